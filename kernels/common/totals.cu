// The sums of runs of rows: a likelihood and its gradient, over the tasks that share them.
//
// Launch: a block for each entry of the result. Reference: _runtime.totals.

#include "common/block.cuh"

__global__ void totals(const double* __restrict__ rows,  // (rows, width)
                       const Index* __restrict__ edges,  // (runs + 1,)
                       double* __restrict__ sums,        // (runs, width)
                       Index width) {
  const Index run = blockIdx.x / width, column = blockIdx.x % width;
  double total = 0;
  for (Index row = edges[run] + threadIdx.x; row < edges[run + 1]; row += blockDim.x) {
    total += rows[row * width + column];
  }
  total = block_reduce(total, Sum());
  if (threadIdx.x == 0) sums[blockIdx.x] = total;
}
