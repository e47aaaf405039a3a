// Newton's step for one unit, by one thread. The twin of gpustats/_latent/newton.py.

#pragma once

#include "gpustats._latent.records:ALIASED"
#include "gpustats._latent.records:FLAT"
#include "gpustats._latent.records:LEAST_COUNT"
#include "gpustats._latent.records:LONGEST_STEP"
#include "latent/pass.cuh"

struct Form {
  enum {
#include "gpustats._latent.records:Form"
  };
};

// What a pivot becomes: it may be lost in rounding, and is positive where the density curves
// upwards.
__device__ inline double usable_pivot(double pivot, double diagonal, double squares,
                                      double if_lost = 0) {
  if (diagonal != 0 && fabs(pivot) <= kAliased * fabs(diagonal)) return if_lost;
  return pivot > 0 ? pivot : max(-pivot, squares);
}

__device__ inline bool is_flat(double pull, double pivot, double count) {
  return fabs(pull) < kFlat * count && pivot < kFlat * count;
}
