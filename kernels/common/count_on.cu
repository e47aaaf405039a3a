// Moves a graph's origin on to its next replay. See _runtime/graphs.py.
//
// Launch: one block.

#include "common/base.cuh"

__global__ void count_on(Index* origin, Index n_steps) {
  if (threadIdx.x == 0) *origin += n_steps;
}
