// The posterior mean and variance of the new points first, ..., first + count - 1, from their
// whitened covariances with the training points.
//
// Launch: a warp per new point. Reference: gp._reference.solve.

#include "common/warp.cuh"
#include "gp/problem.cuh"

template <typename Real>
__global__ void posterior(GP_TRAINING_PARAMETERS,
                          const Real* __restrict__ x_new,  // (members or 1, M, D)
                          Index x_new_step, Index n_new, Index first, Index count, Index n_members,
                          const Real* __restrict__ whitened_cross,  // (members, count, N)
                          const Real* __restrict__ whitened_y,      // (members, N)
                          Real* __restrict__ mean,                  // (members, M)
                          Real* __restrict__ variance,              // (members, M)
                          const double* __restrict__ summary,       // (members, 2)
                          int* flag) {
  const Index row = global_thread_index() / kWarpSize, member = row / count;
  // A warp leaves as a whole, so the shuffles below never miss a lane.
  if (member >= n_members) return;
  double shift = 0, explained = 0;
  for (Index j = lane_index(); j < n_points; j += kWarpSize) {
    const double cross = whitened_cross[row * n_points + j];
    shift += cross * whitened_y[member * n_points + j];
    explained += cross * cross;
  }
  shift = warp_reduce(shift, Sum());
  explained = warp_reduce(explained, Sum());
  if (lane_index() > 0) return;

  const Training<Real> training = GP_TRAINING_OF(member);
  const Index m = first + row - member * count, at = member * n_new + m;
  training.store_posterior(shift, 1 - explained, !isnan(summary[2 * member]), mean[at],
                           variance[at]);
  if (!training.is_finite(x_new + (member * x_new_step * n_new + m) * n_dims)) raise_flag(flag);
}
