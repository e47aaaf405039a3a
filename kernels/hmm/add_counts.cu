// Adds a piece's rows of counts to those of their models, and notes the log-likelihoods so far.
//
// Launch: a thread for each entry of the rows. Reference: hmm._passes.Passes.count.

#include "common/base.cuh"

__global__ void add_counts(const double* __restrict__ rows,   // (n_rows, width)
                           const Index* __restrict__ models,  // (n_rows,), all different
                           double* __restrict__ counts,       // (models, width)
                           double* __restrict__ totals,       // (models,)
                           Index n_rows, Index width) {
  const Index at = global_thread_index();
  if (at >= n_rows * width) return;
  const Index model = models[at / width];
  const double sum = counts[model * width + at % width] += rows[at];
  if (at % width == 0) totals[model] = sum;
}
