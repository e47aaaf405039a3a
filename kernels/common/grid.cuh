// Ordering between blocks, by counters in global memory. One thread of a block calls these: after a
// barrier to publish the block's writes, and before a barrier to let it read the other blocks'.

#pragma once

#include "common/base.cuh"

// __threadfence orders more than is needed here, and takes longer.
__device__ inline void fence() {
#if __CUDA_ARCH__ >= 700
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
#else
  __threadfence();
#endif
}

// Adds `amount` to the counter, and returns whether that brings it to `target`. If it does, or if
// the caller `waits` until it does, all that was published with the counter can then be read.
__device__ inline bool arrive(unsigned* counter, unsigned amount, unsigned target, bool waits) {
  fence();
  const bool last = atomicAdd(counter, amount) + amount == target;
  while (!last && waits && *static_cast<volatile unsigned*>(counter) < target) {
  }
  if (last || waits) fence();
  return last;
}
