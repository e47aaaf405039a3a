// Sums across the running blocks of a launch, with no fence and no counter. Each number has a slot
// of its own in global memory, which holds NaN until it is posted and is used only once.

#pragma once

#include "common/base.cuh"

// The whole block calls this. What is NaN, or could sum to NaN, arrives as infinity.
template <int Size>
__device__ void post(const double* values, volatile double* slots) {
  for (int i = threadIdx.x; i < Size; i += blockDim.x) {
    slots[i] = fabs(values[i]) < 1e300 ? values[i] : infinity<double>();
  }
}

// Waits for all of slots (count, Size), and sums them in a fixed order. Size is even.
template <int Size>
__device__ void collect(const volatile double* slots, int count, double* sums) {
  constexpr int kAtOnce = 24, kChains = 4;
  for (int i = threadIdx.x; i < Size / 2; i += blockDim.x) {
    double totals[2] = {};
#pragma unroll 1
    for (int first = 0; first < count;) {
      const volatile double* own = slots + first * Size + i;
      double values[2][kAtOnce];
#pragma unroll
      for (int c = 0; c < kAtOnce; ++c) {
        values[0][c] = values[1][c] = 0;
        if (first + c < count) values[0][c] = own[c * Size];
        if (first + c < count) values[1][c] = own[c * Size + Size / 2];
      }
#pragma unroll
      for (int c = kAtOnce - 1; c > 0; --c) {
        const int into = c >= kChains ? c % kChains : c / 2;
        values[0][into] += values[0][c];
        values[1][into] += values[1][c];
      }
      if (isnan(values[0][0] + values[1][0])) continue;
      totals[0] += values[0][0];
      totals[1] += values[1][0];
      first += kAtOnce;
    }
    sums[i] = totals[0];
    sums[i + Size / 2] = totals[1];
  }
}
