// Partial sums of the gradient of the log marginal likelihood, from the inverse's lower triangle.
// The covariances' derivatives are never stored.
//
// Launch: `blocks_per_task` blocks a task, whose warps take turns at its tiles of 32 x 32 entries.
// Reference: gp._reference.matrices.contract.

#include "gp/gradient.cuh"

template <typename Stored, typename Real, int D, typename Covariance>
__global__ void contract(GP_PARAMETERS,
                         const double* __restrict__ summary,  // (all tasks, 2)
                         const Real* __restrict__ inverses,   // (tasks, size, size)
                         const Real* __restrict__ alphas,     // (tasks, n_targets, size)
                         double* __restrict__ partials,       // (tasks, blocks_per_task, 3 + kSize)
                         Index size, Index n_targets, Index blocks_per_task) {
  const Index position = blockIdx.x / unsigned(blocks_per_task);
  const int part = blockIdx.x % unsigned(blocks_per_task);
  const Task task = tasks[position];
  const auto training = GP_TRAINING_OF(task);
  const double value = summary[2 * task.index], jitter = summary[2 * task.index + 1];
  inverses += position * size * size, alphas += position * n_targets * size;

  Gradient<Real, Covariance> gradient;
  double alpha = 0;
  const int side = ceil_div(training.n_points, kWarpSize), warps = blocks_per_task * warp_count();
  // The tiles are numbered along the rows of the triangle.
  for (int band = 0, place = part * warp_count() + warp_index();; place += warps) {
    for (; place > band; ++band) place -= band + 1;
    if (band >= side) break;
    const int top = band * kWarpSize, j = place * kWarpSize + lane_index();
    const unsigned seen = __ballot_sync(kAllLanes, training.sees(top + lane_index()));
    if (!training.sees(j)) continue;
    const auto own = training.point(j);
#pragma unroll 1
    for (int i = max(top, j); i < top + kWarpSize; ++i) {
      if (!(seen >> i - top & 1)) continue;
      Real entry = -Real(n_targets) * inverses[i * size + j];
      for (const Real* row = alphas; row < alphas + n_targets * size; row += size) {
        entry += row[i] * row[j];
        if (i == j) alpha += row[i];
      }
      gradient.add(training.covariance, training.point(i), own, i == j, entry, jitter);
    }
  }
  gradient.store(training.prior, alpha, part == 0 || isnan(value) ? value : 0,
                 partials + Index(blockIdx.x) * training.kWidth, flag);
}
