// Whitening in the working precision: y = W (x - high) + bias, where `high` is the mean rounded to
// that precision and the bias makes up for the rounding.

#pragma once

#include "common/linalg.cuh"

// Entry i of the bias, from the float64 mean (D,) and whitener (D, D).
template <typename Real>
__device__ Real whitening_bias(const double* mean, const double* whitener, Index n_dims, Index i) {
  if constexpr (sizeof(Real) == sizeof(double)) return 0;
  double bias = 0;
  for (Index j = 0; j <= i; ++j) bias += whitener[i * n_dims + j] * (Real(mean[j]) - mean[j]);
  return Real(bias);
}

// The number of moments of (1, y), which _gaussian/moments.py describes.
template <typename T>
__device__ constexpr T moment_count(T n_dims, bool diagonal) {
  return diagonal ? 1 + 2 * n_dims : triangle_index(n_dims + 1, T(0));
}

// The power of two at or below a positive x. Scaling by it loses nothing.
__device__ inline double round_down_to_power_of_two(double x) {
  return power_of_two<double>(exponent_of(x));
}

// The log of weight times density, from that at the mean and the squared whitened distance.
template <typename Real>
__device__ Real log_joint(double offset, Real distance) {
  return Real(offset) - Real(0.5) * distance;
}
