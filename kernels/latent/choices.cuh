// Probabilities of categories, and the counts that a pass finds for them.

#pragma once

#include "latent/pass.cuh"

constexpr int kConstant = -1;  // in place of the number of predictors, where there is no logit

// The logits of a unit at one row.
template <int P>
struct Logits {
  Design<P == kConstant ? 0 : P> design;

  __device__ double operator()(const double* unit, int category, int reference = 0) const {
    if (P == kConstant) return unit[category];
    if (category == reference) return 0;
    const double* own = unit + (category - (category > reference)) * (1 + P);
    return own[0] + design.rise(own);
  }

  // What must be subtracted from them to give log probabilities.
  __device__ double log_total(const double* unit, int n_categories) const {
    if (P == kConstant) return 0;
    double largest = 0, total = 0;
    for (int c = 1; c < n_categories; ++c) largest = max(largest, (*this)(unit, c));
    for (int c = 0; c < n_categories; ++c) total += exp((*this)(unit, c) - largest);
    return largest + log(total);
  }

  // Those of a logit's categories but the reference, and then the reference's own.
  template <int C>
  __device__ void probabilities(const double* unit, double (&found)[C]) const {
    double largest = 0;
#pragma unroll(C <= 16 ? C : 1)
    for (int c = 0; c < C - 1; ++c) largest = max(largest, found[c] = (*this)(unit, c + 1));
    // Logits are seldom large enough to overflow, and without a shift the reference needs no exp.
    const double shift = largest > 500 ? largest : 0;
    double total = found[C - 1] = largest > 500 ? exp(-shift) : 1;
#pragma unroll(C <= 16 ? C : 1)
    for (int c = 0; c < C - 1; ++c) total += found[c] = exp(found[c] - shift);
    const double scale = 1 / total;
#pragma unroll(C <= 16 ? C : 1)
    for (int c = 0; c < C; ++c) found[c] *= scale;
  }
};

// A chain's columns of the work table: the marks of first rows, the filtered probabilities of the
// row before, and the ratios of smoothed to predicted probabilities. A filtered probability that is
// too small for the usual arithmetic is kept as its logarithm, and a ratio that is too large as
// minus its logarithm. So a negative number is always a logarithm.
__device__ inline Index opening_column(int n_states) { return 1 + n_states; }
__device__ inline Index before_column(int n_states) { return 2 + n_states; }
__device__ inline Index ratio_column(int n_states) { return 2 + 2 * n_states; }
__device__ inline double log_of_filtered(double kept) { return kept > 0 ? log(kept) : kept; }

__device__ __noinline__ double move_in_logs(double before, double probability, double ratio) {
  return exp(log_of_filtered(before) + log(probability) - ratio);
}

// The counts of a unit's categories at one row, which includes the row's weight.
template <int What>
struct Counts {
  const Row& row;
  int n_classes;
  double weight = 1, symbol = 0;

  __device__ Counts(const Row& row, const Layout& layout, const Term& term, int unit)
      : row(row), n_classes(layout.n_classes) {
    if (What == Counted::kOpenings) weight = row.work[opening_column(n_classes)];
    if (What == Counted::kMoves) weight = row.work[before_column(n_classes) + unit];
    if (What == Counted::kSymbols) {
      symbol = row.data[term.first_column + unit % int(term.n_columns)];
      weight = isnan(symbol) ? 0 : row.work[1 + unit / int(term.n_columns)];
    }
  }

  // What a category's count is made from.
  __device__ double cell(int category) const {
    if (What == Counted::kTotal) return row.work[0];
    if (What == Counted::kSymbols) return symbol == category ? weight : 0;
    return row.work[(What == Counted::kMoves ? ratio_column(n_classes) : 1) + category];
  }

  __device__ double operator()(double cell, double probability) const {
    if (What != Counted::kMoves) return cell;
    return cell < 0 ? move_in_logs(weight, probability, cell)
                    : max(weight, 0.0) * probability * cell;
  }
};
