// A row's logits, as the thread group that shares the row sees them. The whole thread group calls
// each function.

#pragma once

#include "normal/rows.cuh"

template <typename Real, int Threads>
struct Logits {
  const Real* values;  // (K,)
  int count, rank;
  Real largest;

  __device__ Logits(const Real* values, Index count)
      : values(values), count(count), rank(threadIdx.x % Threads), largest(-infinity<Real>()) {
#pragma unroll 1
    for (int k = rank; k < count; k += Threads) largest = max(largest, values[k]);
    largest = group_reduce<Threads>(largest, Max());
  }

  __device__ Real shifted(int k) const { return values[k] - largest; }
  __device__ double exact(int k) const { return double(values[k]) - largest; }

  __device__ double normaliser() const {
    double total = 0;
#pragma unroll 1
    for (int k = rank; k < count; k += Threads) total += exp(exact(k));
    return group_reduce<Threads>(total, Sum());
  }

  __device__ double weight(int k) const { return exp(exact(k)) / normaliser(); }

  // The Gumbel-max trick: the largest of logit - log(exponential) falls on k with its probability.
  __device__ int choose(const Source& source) const {
    if (source.stratum >= 0) return source.stratum;
    Candidate<Real, int> best = {-infinity<Real>(), 0};
#pragma unroll 1
    for (int quad = rank; 4 * quad < count; quad += Threads) {
      const Words words = source.words(quad, Site::kComponent);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int k = 4 * quad + i;
        if (k >= count) break;
        const Real score = shifted(k) - Real(kLn2) * fast_log2(exponential<Real>(words[i]));
        if (score > best.score) best = {score, k};
      }
    }
    return group_best<Threads>(best).index;
  }

  // Turns the components' log densities at a point into their shares of the mixture's density,
  // and returns its logarithm. Thread k % Threads must have written terms[k]; all may read them
  // after.
  __device__ double share_out(double* terms, double normaliser) const {
    double top = -Limits<double>::kHuge, total = 0;
#pragma unroll 1
    for (int k = rank; k < count; k += Threads) top = max(top, terms[k] += exact(k));
    top = group_reduce<Threads>(top, Max());
#pragma unroll 1
    for (int k = rank; k < count; k += Threads) total += terms[k] = exp(terms[k] - top);
    total = group_reduce<Threads>(total, Sum());
#pragma unroll 1
    for (int k = rank; k < count; k += Threads) terms[k] /= total;
    group_sync<Threads>();
    return top + log(total / normaliser);
  }

  // The logits' gradient from one item: grad_log_q (shares - weights), through the density, and
  // reward (one_hot(component) - weights), through the choice.
  __device__ void deposit(double* gradient, bool adds, double normaliser, double grad_log_q,
                          const double* shares, double reward, int component, int* flag) const {
#pragma unroll 1
    for (int k = rank; k < count; k += Threads) {
      const double weight = exp(exact(k)) / normaliser;
      const double own = grad_log_q * (shares[k] - weight) + reward * ((k == component) - weight);
      gradient[k] = (adds ? gradient[k] : 0) + (own + taint(own));
      if (!isfinite(own)) raise_flag(flag);
    }
  }
};

// What multiplies the gradient of a choice's log probability. For a stratified draw, `payoffs` are
// the gradients of the weights; otherwise they are the draws' losses, less their row's baseline.
template <typename Real>
struct Rewards {
  const Real* payoffs;  // (items or 1,), or null
  Index step;
  const double* totals;  // (rows or 1,): the sums of the losses over each row's draws, or null
  Index totals_step;
  Index n_samples;

  template <bool Many>
  __device__ double of(const Items<Many>& items, Index item, double weight) const {
    if (!payoffs) return 0;
    const double payoff = payoffs[item * step];
    if (items.n_strata) return payoff * weight;
    if (!totals) return payoff;
    // This leaves out the draw itself, and summed over an antithetic pair, both.
    const double total = totals[items.row(item) * totals_step];
    return (payoff * n_samples - total) / (n_samples - 1 - items.antithetic);
  }
};
