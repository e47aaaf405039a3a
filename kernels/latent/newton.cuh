// Newton's step for one unit, by one thread. The twin of gpustats/_latent/newton.py.

#pragma once

#include "gpustats._latent.records:ALIASED"
#include "gpustats._latent.records:FLAT"
#include "gpustats._latent.records:LEAST_COUNT"
#include "gpustats._latent.records:LONGEST_STEP"
#include "latent/pass.cuh"

// What a pivot becomes: zero if it is lost, and positive where the density curves upwards.
__device__ inline double usable_pivot(double pivot, double diagonal, double squares) {
  if (diagonal != 0 && fabs(pivot) <= kAliased * fabs(diagonal)) return 0;
  return pivot > 0 ? pivot : max(-pivot, squares);
}

__device__ inline bool is_flat(double pull, double pivot, double count) {
  return fabs(pull) < kFlat * count && pivot < kFlat * count;
}
