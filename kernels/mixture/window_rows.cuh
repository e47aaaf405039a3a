// The rows that the *_full_exact kernels read for a component: the data, or what complete_rows.cu
// has made of it. That is (members, K, width, D + 1): differences from the mean, and last what to
// add to their log density.

#pragma once

#include "mixture/window.cuh"

__device__ inline Index first_completed(const Window<double>& window, Index k) {
  const Mixture& mixture = window.mixture;
  return (window.position * mixture.n_components + k) * window.width * (mixture.n_dims + 1);
}

template <typename Stored, bool Completed>
struct WindowRows {
  const Stored* const __restrict__ values;
  const double* const mean;
  const int stride;

  __device__ WindowRows(const Stored* x, const Window<double>& window, Index k)
      : values(x +
               (Completed ? first_completed(window, k) : window.first_row * window.mixture.n_dims)),
        mean(window.mixture.mean(k)),
        stride(window.mixture.n_dims + Completed) {}

  __device__ const Stored* row(int number) const { return values + Index(number) * stride; }
  __device__ double centre(int column) const { return Completed ? 0 : mean[column]; }
  __device__ double correction(int number) const { return Completed ? row(number)[stride - 1] : 0; }
};
