// A compiled distribution at one row. gpustats/_latent/_cuda/source.py writes the struct Formula:
//
//   kLocal, kWidth, kPredictors, kHasTrials, kHasOffset
//   void prepare(unit)                                           fills its fields, which no row
//   changes double value(x, rise, trials) double derivatives(chain, x, rise, trials, slopes, bends)
//   also gives the value

#pragma once

#include "compiler/integrals.cuh"
#include "compiler/special.cuh"
#include "latent/pass.cuh"

template <typename Formula>
struct Observation {
  double x[Formula::kWidth], offset = 0, trials = 0;
  bool is_seen = false;

  __device__ Observation(const Row& row, const Layout& layout, const Term& term, Index j) {
    const Index column = term.first_column + j;
#pragma unroll
    for (int i = 0; i < Formula::kWidth; ++i) {
      x[i] = row.data[column + i];
      is_seen |= !isnan(x[i]);
    }
    if (Formula::kHasTrials) trials = row.data[layout.first_trials + column * layout.trials_step];
    if (Formula::kHasOffset) offset = row.data[layout.first_offset + column * layout.offset_step];
  }
};

template <typename Formula>
__device__ const Formula& formula_of(const Row& row, const Term& term, Index unit) {
  return *reinterpret_cast<const Formula*>(row.derived(term, unit));
}
