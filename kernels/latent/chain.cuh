// The steps of the forward recursion, for one thread.
//
// A step is in plain arithmetic while no state's share of it is tiny, and else in logarithms. So a
// state that has been all but ruled out can still come back. choices.cuh says how both kinds of
// number share a table. Few steps take the slow way, so its functions are kept small and apart.

#pragma once

#include "latent/choices.cuh"
#include "latent/windows.cuh"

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

// The transitions that lead into one row.
template <int S, int P>
struct Matrix {
  static constexpr int kUnitSize = P == kConstant ? 2 * S : S * (1 + P);
  const double* units;
  Logits<P> logits;

  // Calls `visit(j, probability)` for the moves from state i.
  template <typename Visit>
  __device__ __forceinline__ void for_each_move(int i, Visit visit) const {
    const double* unit = units + i * kUnitSize;
    if constexpr (P == kConstant) {
      for_each_state<S>([&](int j) { visit(j, unit[S + j]); });
    } else {
      double own[S];
      logits.probabilities(unit, own);
      for_each_state<S>([&](int j) {
        visit(j, j == i ? own[S - 1] : j < i ? own[j] : own[max(j - 1, 0)]);
      });
    }
  }
};

// A point's gates. The initial probabilities are the unit before the transitions'.
template <int S, int P>
struct Chain {
  const double *units, *centres;

  __device__ Chain(const Row& row, const Term& term)
      : units(row.unit(term, 0)), centres(units + term.first_centre) {}

  __device__ double log_initial(int j) const { return units[j - 2 * S]; }
  __device__ Matrix<S, P> at(Cells<const double> predictors) const {
    return {units, {{predictors, centres}}};
  }
};

// A small matrix of logits is worked out once for all its uses.
template <int S, int P>
struct Moves {
  static constexpr bool kIsKept = P != kConstant && S <= 4;
  Matrix<S, P> matrix;
  double kept[kIsKept ? S : 1][kIsKept ? S : 1];

  __device__ explicit Moves(const Matrix<S, P>& matrix) : matrix(matrix) {
    if constexpr (kIsKept) {
      for_each_state<S>(
          [&](int i) { matrix.for_each_move(i, [&](int j, double move) { kept[i][j] = move; }); });
    }
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_move(int i, Visit visit) const {
    if constexpr (kIsKept) {
      for_each_state<S>([&](int j) { visit(j, kept[i][j]); });
    } else {
      matrix.for_each_move(i, visit);
    }
  }

  // Adds to `predicted`.
  __device__ void predict(const States<S>& filtered, States<S>& predicted) const {
    for_each_state<S>([&](int i) {
      const double share = max(filtered[i], 0.0);
      for_each_move(i, [&](int j, double move) { predicted[j] += share * move; });
    });
  }
};

// Replaces filtered probabilities by the logarithms of the predicted ones.
template <int S, int P>
__device__ __noinline__ void predict_in_logs(Matrix<S, P> matrix, States<S>& shares) {
  double largest[S], totals[S];
#pragma unroll 1
  for (int j = 0; j < S; ++j) largest[j] = -Limits<double>::kHuge, totals[j] = 0;
#pragma unroll 1
  for (int i = 0; i < S; ++i) {
    const double before = log_of_filtered(shares[i]);
    matrix.for_each_move(i, [&](int j, double move) {
      const double term = before + log(move), fall = exp(-fabs(term - largest[j]));
      totals[j] = term > largest[j] ? totals[j] * fall + 1 : totals[j] + fall;
      largest[j] = max(largest[j], term);
    });
  }
#pragma unroll 1
  for (int j = 0; j < S; ++j) shares[j] = largest[j] + log(totals[j]);
}

template <int S>
__device__ __noinline__ double normalise_in_place(States<S>& logs) {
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
  return log_total;
}

// Replaces logarithms by filtered probabilities, and returns the logarithm of their total.
template <int S>
__device__ double normalise(States<S>& logs) {
  States<S> own = logs;  // Only this copy needs an address.
  const double log_total = normalise_in_place(own);
  logs = own;
  return log_total;
}

// Each state's density at one row.
template <int S>
struct Densities {
  double logs[S], scaled[S], shift = -Limits<double>::kHuge;

  __device__ explicit Densities(Cells<double> cells) {
    for_each_state<S>([&](int j) { shift = max(shift, logs[j] = cells[j]); });
    for_each_state<S>([&](int j) { scaled[j] = exp(logs[j] - shift); });
  }
};

// The filtered probabilities, and the log-likelihood of the rows that led to them.
template <int S, int P>
struct Filter {
  States<S> filtered;
  double logs = 0, product = 1;

  __device__ double log_likelihood() const { return logs + log(product); }

  __device__ void open(const Chain<S, P>& chain, const Densities<S>& densities) {
    for_each_state<S>([&](int j) { filtered[j] = chain.log_initial(j) + densities.logs[j]; });
    logs += normalise(filtered);
  }

  __device__ void advance(const Moves<S, P>& moves, const Densities<S>& densities) {
    States<S> joint = {};
    moves.predict(filtered, joint);
    double total = 0;
    bool is_plain = true;
    for_each_state<S>([&](int j) {
      total += joint[j] *= densities.scaled[j];
      is_plain &= joint[j] > kLeastShare;
    });
    if (!is_plain) {
      States<S> own = filtered;
      predict_in_logs(moves.matrix, own);
      for_each_state<S>([&](int j) { filtered[j] = own[j] + densities.logs[j]; });
      logs += normalise(filtered);
      return;
    }
    const double scale = 1 / total;
    for_each_state<S>([&](int j) { filtered[j] = joint[j] * scale; });
    logs += densities.shift;
    product *= total;
    if (product < 1e-100) logs += log(product), product = 1;
  }
};
