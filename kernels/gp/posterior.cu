// For the new points first, ..., first + n_rows - 1, in the data's units:
//   mean     = prior mean + row . weights
//   variance = prior variance - row . other
// If `slopes`, the rows are derivatives, and so are the results.
//
// Launch: a warp per new point. Reference: gp._reference.matrices.posterior.

#include "common/warp.cuh"
#include "gp/problem.cuh"

// The whole warp calls this. `size` is a multiple of 32.
template <typename Real>
__device__ double dot(const Real* a, const Real* b, Index size) {
  double total = 0;
#pragma unroll 2
  for (Index j = 4 * lane_index(); j < size; j += 4 * kWarpSize) {
    const Vector<Real, 4> u = load_vector<4>(a + j), v = load_vector<4>(b + j);
    total += u[0] * v[0] + u[1] * v[1] + u[2] * v[2] + u[3] * v[3];
  }
  return warp_reduce(total, Sum());
}

template <typename Real>
__global__ void posterior(const double* __restrict__ priors, const Task* __restrict__ tasks,
                          const double* __restrict__ summary,  // (all tasks, 2)
                          const Real* __restrict__ rows,       // (tasks, n_rows, size)
                          const Real* __restrict__ variances,  // (tasks, n_rows)
                          const Real* __restrict__ weights,    // (tasks, n_targets, size)
                          const Real* __restrict__ others,     // like rows, or null
                          Real* __restrict__ mean,             // (all new points, n_outputs)
                          Real* __restrict__ variance,         // likewise, or null
                          Index prior_width, Index n_outputs, Index n_targets, Index size,
                          Index first, Index n_rows, Index slopes, Index blocks_per_task) {
  const Index position = blockIdx.x / unsigned(blocks_per_task);
  const Index m = blockIdx.x % unsigned(blocks_per_task) * warp_count() + warp_index();
  const Task task = tasks[position];
  // A warp leaves as a whole, so the shuffles below never miss a lane.
  if (m >= n_rows || first + m >= task.n_new) return;
  const double* prior = priors + task.prior * prior_width;
  const double unit = isnan(summary[2 * task.index]) ? not_a_number<double>() : 1 / prior[kScale];
  const Index row = position * n_rows + m, at = task.first_result + (first + m) * n_outputs;

  double left = 0;
  if (variance) {
    left = variances[row] - (1 + slopes) * dot(rows + row * size, others + row * size, size);
    if (!slopes && left < 0) left = 0;
  }
  for (Index output = 0; output < n_targets; ++output) {
    const double shift =
        dot(rows + row * size, weights + (position * n_targets + output) * size, size);
    if (lane_index() > 0) continue;
    mean[at + output] = Real((slopes ? 0 : prior[kMean]) + shift * unit);
    if (variance) variance[at + output] = Real(left * square(unit));
  }
}
