// The steps of the forward and backward recursions, for one thread.
//
// A step is in plain arithmetic while no state's share of it is tiny, and else in logarithms. So a
// state that has been all but ruled out can still come back. choices.cuh says how both kinds of
// number share a table.

#pragma once

#include "latent/choices.cuh"

// A share above the first is not disturbed by leaving out those below the second.
constexpr double kLeastShare = 1e-200, kLogNegligible = -575;

// Calls `visit(i)` for each state. Up to 16 of them stay in registers.
template <int S, typename Visit>
__device__ __forceinline__ void for_each_state(Visit visit) {
#pragma unroll(S <= 16 ? S : 1)
  for (int i = 0; i < S; ++i) visit(i);
}

template <int S>
using States = Vector<double, S>;

// The transition matrix that leads into one row.
template <int S, int P>
struct Moves {
  static constexpr bool kIsKept = P != kConstant && S <= 4;
  const Logits<P> logits;
  const double* units;
  Index unit_size;
  States<S> kept[kIsKept ? S : 1];

  __device__ Moves(const Row& row, const Term& term)
      : logits(row, term), units(row.unit(term, 0)), unit_size(term.unit_size) {
    if constexpr (kIsKept) for_each_state<S>([&](int i) { kept[i] = compute(i); });
  }

  __device__ States<S> from(int i) const { return kIsKept ? kept[i] : compute(i); }

  __device__ States<S> compute(int i) const {
    States<S> found;
    if constexpr (P == kConstant) {
      for_each_state<S>([&](int j) { found[j] = units[i * 2 * S + S + j]; });
    } else {
      double own[S];
      logits.probabilities(units + i * unit_size, own);
      for_each_state<S>(
          [&](int j) { found[j] = j == i ? own[S - 1] : own[j < i ? j : max(j - 1, 0)]; });
    }
    return found;
  }

  __device__ States<S> predicted(const States<S>& filtered) const {
    States<S> found = {};
    for_each_state<S>([&](int i) {
      const States<S> own = from(i);
      for_each_state<S>([&](int j) { found[j] += max(filtered[i], 0.0) * own[j]; });
    });
    return found;
  }

  // Few steps come here, so it is kept small and apart.
  __device__ __noinline__ States<S> log_predicted(States<S> filtered) const {
    States<S> largest, totals = {};
#pragma unroll 1
    for (int j = 0; j < S; ++j) largest[j] = -Limits<double>::kHuge;
#pragma unroll 1
    for (int i = 0; i < S; ++i) {
      const States<S> own = compute(i);
      const double before = log_of_filtered(filtered[i]);
#pragma unroll 1
      for (int j = 0; j < S; ++j) {
        const double term = before + log(own[j]), fall = exp(-fabs(term - largest[j]));
        totals[j] = term > largest[j] ? totals[j] * fall + 1 : totals[j] + fall;
        largest[j] = max(largest[j], term);
      }
    }
#pragma unroll 1
    for (int j = 0; j < S; ++j) largest[j] += log(totals[j]);
    return largest;
  }
};

// The slow paths build their own matrix, so that the usual one's never leaves its registers.
template <int S, int P>
__device__ __noinline__ States<S> log_predicted(Row row, const Term& term, States<S> filtered) {
  return Moves<S, P>(row, term).log_predicted(filtered);
}

// Each state's density at one row.
template <int S>
struct Densities {
  States<S> logs, scaled;
  double shift = -Limits<double>::kHuge;

  __device__ explicit Densities(const Row& row) {
    for_each_state<S>([&](int j) { shift = max(shift, logs[j] = row.work[1 + j]); });
    for_each_state<S>([&](int j) { scaled[j] = exp(logs[j] - shift); });
  }
};

template <int S>
struct Normalised {
  States<S> shares;
  double log_total;
};

template <int S>
__device__ __noinline__ Normalised<S> normalised(States<S> logs) {
  double largest = -Limits<double>::kHuge, total = 0;
#pragma unroll 1
  for (int j = 0; j < S; ++j) largest = max(largest, logs[j]);
#pragma unroll 1
  for (int j = 0; j < S; ++j) total += exp(logs[j] - largest);
  const double log_total = largest + log(total);
#pragma unroll 1
  for (int j = 0; j < S; ++j) {
    const double own = total == 0 ? log_total : logs[j] - log_total;
    logs[j] = own > kLogNegligible ? exp(own) : own;
  }
  return {logs, log_total};
}

// The filtered probabilities, and the log-likelihood of the rows that led to them.
template <int S, int P>
struct Filter {
  States<S> filtered;
  double logs = 0, product = 1;

  __device__ double log_likelihood() const { return logs + log(product); }

  __device__ void take(States<S> log_prior, const Densities<S>& densities) {
    for_each_state<S>([&](int j) { log_prior[j] += densities.logs[j]; });
    const Normalised<S> found = normalised<S>(log_prior);
    filtered = found.shares;
    logs += found.log_total;
  }

  // The initial probabilities are the unit before the transitions'.
  __device__ void open(const Row& row, const Term& term) {
    States<S> initial;
    for_each_state<S>([&](int j) { initial[j] = row.unit(term, 0)[j - 2 * S]; });
    take(initial, Densities<S>(row));
  }

  __device__ void advance(const Row& row, const Term& term, const Moves<S, P>& moves,
                          const Densities<S>& densities) {
    States<S> joint = moves.predicted(filtered);
    double total = 0;
    bool is_plain = true;
    for_each_state<S>([&](int j) {
      total += joint[j] *= densities.scaled[j];
      is_plain &= joint[j] > kLeastShare;
    });
    if (!is_plain) return take(log_predicted<S, P>(row, term, filtered), densities);
    const double scale = 1 / total;
    for_each_state<S>([&](int j) { filtered[j] = joint[j] * scale; });
    logs += densities.shift;
    product *= total;
    if (product < 1e-100) logs += log(product), product = 1;
  }
};
