// Copies from global to shared memory that go on while the thread works. Cards before sm_80 make
// them at once.

#pragma once

#include "common/base.cuh"

// Starts copying N numbers, which take 4, 8 or 16 bytes. Unless they exist, it writes zeros.
template <int N, typename T>
__device__ void start_copy(T* target, const T* source, bool exists = true) {
#if __CUDA_ARCH__ >= 800
  constexpr int kBytes = N * sizeof(T);
  const unsigned address = unsigned(__cvta_generic_to_shared(target));
  const int size = exists ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(source),
                 "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(source),
                 "n"(kBytes), "r"(size)
                 : "memory");
  }
#else
  store_vector(target, exists ? load_vector<N>(source) : Vector<T, N>{});
#endif
}

// Waits for this thread's copies. Other threads see them after a barrier.
__device__ inline void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}
