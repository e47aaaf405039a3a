// One step of Adam on the ELBO of a Gaussian or a mixture, from stratified path derivatives.
//
// It works in the coordinates that make each component standard normal: with L its factor, the mean
// moves by L m, and L becomes L T, where T is lower triangular with the exponential of its move on
// the diagonal. A component's gradient is not weighted, and a logit's is its component's ELBO less
// the mixture's. So nothing depends on units, and near the optimum the curvature is about 1.
//
// Launch: a block per member. Reference: _reparameterised._reference.adam.

#include "common/block.cuh"
#include "fitting/adam.cuh"

enum Memory {
#include "gpustats._reparameterised.records:Memory"
};
enum Control {
#include "gpustats._reparameterised.records:Control"
};
enum Report {
#include "gpustats._reparameterised.records:Report"
};

// One member's parameters and its optimiser's memory.
struct Member {
  double *mean, *scale, *logits, *memory;
  Index n_components, n;
  bool full;

  __device__ Index scale_size() const { return full ? n * n : n; }
  __device__ Index n_coordinates() const { return n + scale_size() + 1; }

  __device__ double& at(Memory which, Index k, Index coordinate) const {
    return memory[(which * n_components + k) * n_coordinates() + coordinate];
  }

  // Entry i of L^T x.
  template <typename Real>
  __device__ double pull_back(Index k, Index i, const Real* x, Index stride) const {
    if (!full) return exp(0.5 * scale[k * n + i]) * x[i];
    double total = 0;
    for (Index l = i; l < n; ++l) total += scale[(k * n + l) * n + i] * x[l * stride];
    return total;
  }

  // For a coordinate of the mean or the scale, from the gradients for the parameters.
  template <typename Real>
  __device__ double gradient(Index k, Index coordinate, const Real* by_mean,
                             const Real* by_scale) const {
    if (coordinate < n) return pull_back(k, coordinate, by_mean + k * n, 1);
    by_scale += k * scale_size();
    if (!full) return 2.0 * by_scale[coordinate - n];
    const Index i = coordinate / n - 1, j = coordinate % n;
    return j > i ? 0 : pull_back(k, i, by_scale + j, n);
  }

  // Moves entry i of a mean, and row i of its factor.
  __device__ void move_row(Index k, Index i) const {
    const double* move = &at(kMove, k, 0);
    if (!full) {
      mean[k * n + i] += exp(0.5 * scale[k * n + i]) * move[i];
      scale[k * n + i] += 2 * move[n + i];
      return;
    }
    double *row = scale + (k * n + i) * n, shift = 0;
    const double* turn = move + n;
    for (Index j = 0; j <= i; ++j) {
      shift += row[j] * move[j];
      double entry = row[j] * exp(turn[j * n + j]);
      for (Index l = j + 1; l <= i; ++l) entry += row[l] * turn[l * n + j];
      row[j] = entry;
    }
    mean[k * n + i] += shift;
  }

  __device__ void move_logits() const {
    double total = 0;
    for (Index k = threadIdx.x; k < n_components; k += blockDim.x) {
      total += exp(logits[k] += at(kMove, k, n_coordinates() - 1));
    }
    total = block_reduce(total, Sum());
    for (Index k = threadIdx.x; k < n_components; k += blockDim.x) logits[k] -= log(total);
  }
};

// Leaves every coordinate's gradient in kMove, and returns the ELBO: NaN if anything is not finite.
template <typename Real>
__device__ double find_gradients(const Member& member, const Real* log_p, const Real* log_q,
                                 const Real* by_mean, const Real* by_scale, Index n_samples) {
  const Index last = member.n_coordinates() - 1;
  double elbo = 0;
  for (Index k = threadIdx.x; k < member.n_components; k += blockDim.x) {
    double total = 0;
#pragma unroll 8
    for (Index draw = 0; draw < n_samples; ++draw) {
      const Index item = (draw * member.n_components + k) * gridDim.x;
      total += double(log_p[item]) - log_q[item];
    }
    elbo += exp(member.logits[k]) * (member.at(kMove, k, last) = total / n_samples);
  }
  elbo = block_reduce(elbo, Sum());

  double suspect = 0;
  for (Index place = threadIdx.x; place < member.n_components * (last + 1); place += blockDim.x) {
    const Index k = place / (last + 1), coordinate = place % (last + 1);
    double& gradient = member.at(kMove, k, coordinate);
    gradient = coordinate == last ? gradient - elbo
                                  : member.gradient(k, coordinate, by_mean, by_scale) / n_samples;
    suspect += 0 * square(gradient);
  }
  return elbo + block_reduce(suspect, Sum());
}

template <typename Real>
__global__ void __launch_bounds__(256)
    adam(double* mean, double* scale, double* logits, double* memory,  // as in Ascent
         const double* __restrict__ controls,                          // (B, kControls)
         const Real* __restrict__ log_p,                               // (draws, K, B)
         const Real* __restrict__ log_q,                               // (draws, K, B)
         const Real* __restrict__ by_mean,   // (B, K, D), summed over the draws
         const Real* __restrict__ by_scale,  // (B, K, D) or (B, K, D, D), likewise
         double* __restrict__ report,        // (B, kReported)
         Index n_samples, Index n_components, Index n_dims, Index full, Index step,
         double negligible) {
  const Index start = blockIdx.x * n_components, scale_size = full ? n_dims * n_dims : n_dims;
  const Index n_coordinates = n_dims + scale_size + 1;
  const Member member = {mean + start * n_dims,
                         scale + start * scale_size,
                         logits + start,
                         memory + start * kMemories * n_coordinates,
                         n_components,
                         n_dims,
                         bool(full)};
  const double elbo =
      find_gradients(member, log_p + blockIdx.x, log_q + blockIdx.x, by_mean + start * n_dims,
                     by_scale + start * scale_size, n_samples);
  controls += Index(blockIdx.x) * kControls;
  report += Index(blockIdx.x) * kReported;
  if (threadIdx.x == 0) report[kElbo] = elbo, report[kDrift] = report[kSpread] = 0;
  if (!(controls[kRate] > 0 && isfinite(elbo))) return;

  // The drift is the largest squared t statistic of a gradient's sum since the age was 0, unless
  // that sum is negligible. The spread is the largest root mean square of a gradient.
  const double count = controls[kAge] + 1, kept = count > 1;
  const Adam rule(step);
  double drift = 0, spread = 0;
  for (Index place = threadIdx.x; place < n_components * n_coordinates; place += blockDim.x) {
    const Index k = place / n_coordinates, coordinate = place % n_coordinates;
    const auto at = [&](Memory which) -> double& { return member.at(which, k, coordinate); };
    const double gradient = at(kMove), weight = exp(member.logits[k]);
    at(kMove) = controls[kRate] *
                rule.advance(at(kFirst), at(kSecond), at(kBoost), gradient, coordinate < n_dims);
    const double sum = at(kSum) = kept * at(kSum) + gradient;
    const double squares = at(kSquares) = kept * at(kSquares) + square(gradient);
    if (weight * square(sum) > square(negligible * count))
      drift = max(drift, square(sum) / squares);
    spread = max(spread, sqrt(weight * squares / count));
  }
  drift = block_reduce(drift, Max());
  spread = block_reduce(spread, Max());
  if (threadIdx.x == 0) report[kDrift] = drift, report[kSpread] = spread;

  for (Index row = threadIdx.x; row < n_components * n_dims; row += blockDim.x) {
    member.move_row(row / n_dims, row % n_dims);
  }
  member.move_logits();
}
