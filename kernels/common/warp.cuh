// Collectives over a warp, or over aligned groups of its lanes. All 32 lanes must call them.

#pragma once

#include "common/base.cuh"

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

__device__ inline int lane_index() { return threadIdx.x % kWarpSize; }
__device__ inline int warp_index() { return threadIdx.x / kWarpSize; }
__device__ inline int warp_count() { return blockDim.x / kWarpSize; }

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// For floating-point numbers Max and Min skip NaN.
struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

struct Min {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return min(a, b);
  }
};

// Every lane of a group gets the same bits. Lanes is a power of two.
template <int Lanes = kWarpSize, typename T, typename Operation>
__device__ T warp_reduce(T value, Operation operation) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = operation(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Each of the first `Lanes` lanes gets the reduction of its value and those of the lanes before it.
template <int Lanes = kWarpSize, typename T, typename Operation>
__device__ T warp_inclusive_scan(T value, Operation operation) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) {
    const T before = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value = operation(before, value);
  }
  return value;
}

// Each lane gets the sum over the lanes that are a multiple of `Stride`, a power of two, away.
template <int Stride, typename T>
__device__ T warp_strided_sum(T value) {
#pragma unroll
  for (int distance = Stride; distance < kWarpSize; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Sums N values over the warp with about N shuffles, not 5 N: at each stage a lane hands half of
// its values to its partner. Lane l gets the sum of values[l % N]. N is a power of two up to 32.
// The sums may also be over the lanes `Stride` apart, all of them or N at a time; l counts those.
template <int N, int Stride = 1, int Lanes = kWarpSize / Stride, typename T>
__device__ T warp_transposed_sum(T (&values)[N]) {
#pragma unroll
  for (int half = N / 2; half > 0; half /= 2) {
    const bool upper = lane_index() & half * Stride;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      if (i >= half) break;
      const T kept = upper ? values[i + half] : values[i];
      const T given = upper ? values[i] : values[i + half];
      values[i] = kept + __shfl_xor_sync(kAllLanes, given, half * Stride);
    }
  }
  return Lanes == N ? values[0] : warp_strided_sum<N * Stride>(values[0]);
}
