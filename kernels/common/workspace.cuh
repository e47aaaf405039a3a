// Scratch memory of one block, sized at launch. The twin of _runtime.launch.Workspace.

#pragma once

#include "common/base.cuh"

template <typename T>
__device__ T* dynamic_shared() {
  extern __shared__ __align__(16) unsigned char dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

// Shared memory where it fits on chip, and otherwise this block's part of `buffer`.
template <typename T, bool OnChip>
__device__ T* block_workspace(unsigned char* buffer, Index block_bytes) {
  if constexpr (OnChip) {
    return dynamic_shared<T>();
  } else {
    return reinterpret_cast<T*>(buffer + blockIdx.x * block_bytes);
  }
}

// The same, for each thread group of `Threads` consecutive threads.
template <typename T, int Threads, bool OnChip>
__device__ T* group_workspace(unsigned char* buffer, Index group_bytes) {
  auto* bytes = block_workspace<unsigned char, OnChip>(buffer, blockDim.x / Threads * group_bytes);
  return reinterpret_cast<T*>(bytes + threadIdx.x / Threads * group_bytes);
}
