// Collectives over a block of whole warps. All its threads must call them, and all get the result.
//
// The forms that take `scratch`, shared memory with a slot for each of a power of two of warps,
// cost one barrier. Nothing may write to that scratch again until the block has passed a later
// barrier.

#pragma once

#include "common/warp.cuh"

constexpr int kMaxWarps = 32;

// Reduces each of N values, in place.
template <int N, typename T, typename Operation>
__device__ void block_reduce(Vector<T, N>& values, Operation operation, Vector<T, N>* scratch) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = warp_reduce(values[i], operation);
  if (lane_index() == 0) scratch[warp_index()] = values;
  __syncthreads();
  values = scratch[0];
#pragma unroll 1
  for (int warp = 1; warp < warp_count(); ++warp) {
    const Vector<T, N> other = scratch[warp];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = operation(values[i], other[i]);
  }
}

template <typename T, typename Operation>
__device__ T block_reduce(T value, Operation operation) {
  __shared__ Vector<T, 1> scratch[kMaxWarps];
  Vector<T, 1> values = {value};
  block_reduce(values, operation, scratch);
  __syncthreads();
  return values[0];
}

template <int MaxWarps, typename T>
__device__ T block_max(T value, T (&scratch)[MaxWarps]) {
  value = warp_reduce(value, Max());
  if (lane_index() == 0) scratch[warp_index()] = value;
  __syncthreads();
  return warp_reduce<MaxWarps>(scratch[min(lane_index() % MaxWarps, warp_count() - 1)], Max());
}

// Lane l of every warp gets the block's sum of values[l % N], for a fraction of the work that
// block_reduce needs to give every thread all N. N is a power of two up to 32.
template <int MaxWarps, int N, typename T>
__device__ T block_transposed_sum(T (&values)[N], T (&scratch)[MaxWarps][N]) {
  const T in_warp = warp_transposed_sum(values);
  if (lane_index() < N) scratch[warp_index()][lane_index()] = in_warp;
  __syncthreads();
  T total = 0;
#pragma unroll
  for (int first = 0; first < MaxWarps; first += kWarpSize / N) {
    const int warp = first + lane_index() / N;
    if (warp < warp_count()) total += scratch[warp][lane_index() % N];
  }
  return warp_strided_sum<N>(total);
}

template <typename T>
struct Scan {
  T before;  // over the threads before this one
  T total;
};

// For operations whose identity is zero.
template <int MaxWarps, typename T, typename Operation>
__device__ Scan<T> block_scan(T value, Operation operation, T (&scratch)[MaxWarps]) {
  const T inclusive = warp_inclusive_scan(value, operation);
  const T in_warp = __shfl_up_sync(kAllLanes, inclusive, 1);
  if (lane_index() == kWarpSize - 1) scratch[warp_index()] = inclusive;
  __syncthreads();
  T by_warp = lane_index() < warp_count() ? scratch[lane_index()] : 0;
  by_warp = warp_inclusive_scan<MaxWarps>(by_warp, operation);
  const T earlier = __shfl_sync(kAllLanes, by_warp, max(warp_index() - 1, 0));
  return {operation(warp_index() > 0 ? earlier : 0, lane_index() > 0 ? in_warp : 0),
          __shfl_sync(kAllLanes, by_warp, MaxWarps - 1)};
}

// A thread group is an aligned group of up to 32 lanes, or else the whole block.
template <int Threads, typename T, typename Operation>
__device__ T group_reduce(T value, Operation operation) {
  if constexpr (Threads <= kWarpSize) {
    return warp_reduce<Threads>(value, operation);
  } else {
    return block_reduce(value, operation);
  }
}

template <int Threads>
__device__ void group_sync() {
  if constexpr (Threads <= kWarpSize) {
    __syncwarp();
  } else {
    __syncthreads();
  }
}

// A score and where it was found.
template <typename Real, typename Position>
struct Candidate {
  Real score;
  Position index;
};

// The thread group's highest score, at the lowest index that has it.
template <int Threads, typename Real, typename Position>
__device__ Candidate<Real, Position> group_best(Candidate<Real, Position> own) {
  constexpr Position kNever = (Uint64(1) << (8 * sizeof(Position) - 1)) - 1;
  const Real best = group_reduce<Threads>(own.score, Max());
  return {best, group_reduce<Threads>(own.score < best ? kNever : own.index, Min())};
}
