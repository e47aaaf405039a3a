// One thread's moments of some columns under one diagonal Gaussian. With Gaps, NaN in x counts by
// its expected moments.

#pragma once

#include "mixture/records.cuh"

// Moments of u = (x - high) * scale. The scale is a power of two, so one product subtracts exactly.
// The columns are `Stride` apart, and the caller adds to the count.
template <typename Real, bool Gaps, int Count, int Stride>
struct Panel {
  Real scale[Count], shift[Count], first[Count] = {}, second[Count] = {}, count = 0;
  Real missing[Count] = {};

  __device__ Panel(const Mixture& mixture, Index k, int column) {
#pragma unroll
    for (int j = 0; j < Count; ++j) {
      const Index at = min(Index(column + j * Stride), mixture.n_dims - 1);
      scale[j] = Real(round_down_to_power_of_two(mixture.whitener(k)[at]));
      shift[j] = -Real(mixture.mean(k)[at]) * scale[j];
    }
  }

  __device__ void add(Real share, const Vector<Real, Count>& x) {
#pragma unroll
    for (int j = 0; j < Count; ++j) {
      const bool absent = Gaps && isnan(x[j]);
      const Real u = absent ? 0 : x[j] * scale[j] + shift[j], weighted = share * u;
      first[j] += weighted;
      second[j] += weighted * u;
      if (absent) missing[j] += share;
    }
  }

  // Adds the moments of y = u * ratio + bias to `moments`, and starts afresh.
  __device__ void flush(const Mixture& mixture, Index k, int column, double* moments) {
    if (column == 0) moments[0] += count;
#pragma unroll
    for (int j = 0; j < Count; ++j) {
      if (column + j * Stride >= mixture.n_dims) break;
      const double mean = mixture.mean(k)[column + j * Stride],
                   whitener = mixture.whitener(k)[column + j * Stride];
      const double ratio = whitener / scale[j], bias = (Real(mean) - mean) * whitener;
      const double sum = ratio * first[j] + bias * count;
      moments[1 + column + j * Stride] += sum;
      moments[1 + mixture.n_dims + column + j * Stride] +=
          square(ratio) * second[j] + bias * (ratio * first[j] + sum) + missing[j];
      first[j] = second[j] = missing[j] = 0;
    }
    count = 0;
  }
};
