// Products of a sequence's transfer matrices, which are in float64 logs and have at most 32 states.

#pragma once

#include "common/block.cuh"
#include "hmm/records.cuh"

// The log of the sum of exp(term(k)), or the largest term. NaN gives NaN.
template <int PathRule, int States, typename Term>
__device__ double combine(Term term) {
  double top = -infinity<double>(), sum = 0;
#pragma unroll(States <= 4 ? States : 1)
  for (int k = 0; k < States; ++k) top = term(k) > top || isnan(term(k)) ? term(k) : top;
  if (PathRule == kBest) return top;
#pragma unroll(States <= 4 ? States : 1)
  for (int k = 0; k < States; ++k) sum += exp(term(k) - level_of(top));
  return top + log(sum);
}
