// sums[r] = the sum of the rows in run r, in order.
//
// Launch: a thread for each entry of the sums. Reference: hmm._reference.count.

#include "hmm/records.cuh"

__global__ void sum_runs(const Run* __restrict__ runs, Index n_runs,
                         const double* __restrict__ rows,  // (rows, width)
                         double* __restrict__ sums,        // (n_runs, width)
                         Index width) {
  const Index at = global_thread_index();
  if (at >= n_runs * width) return;
  const Run run = runs[at / width];
  const double* column = rows + run.first * width + at % width;
  double total = 0;
#pragma unroll 16
  for (Index i = 0; i < run.count; ++i) total += column[i * width];
  sums[at] = total;
}
