// The gradients for the points, mean and log_var of a diagonal Gaussian's log density.
//
// Launch: a thread group per part of a row.
// Reference: _reparameterised._reference.gradients.logpdf_backward.

#include "normal/mixture.cuh"

template <typename Real, int Threads, bool Packed, bool Many>
__global__ void __launch_bounds__(kBlockSize<Threads>)
    logpdf_backward(const Real* __restrict__ grad, Index grad_step,        // (items or 1,)
                    const Real* __restrict__ z, Index z_step,              // (items or 1, D)
                    const Real* __restrict__ mean, Index mean_step,        // (rows or 1, D)
                    const Real* __restrict__ log_var, Index log_var_step,  // (rows or 1, D)
                    Real* __restrict__ grad_z,                             // (items, D)
                    Real* __restrict__ grad_mean,                          // (thread groups, D)
                    Real* __restrict__ grad_log_var,                       // (thread groups, D)
                    Items<Many> items, Index n_dims, int* flag) {
  const RowThreadGroup<Real, Threads, Packed> thread_group(items, n_dims);
  mean += items.row(thread_group.index) * mean_step * n_dims;
  log_var += items.row(thread_group.index) * log_var_step * n_dims;

  Real suspect = 0;
#pragma unroll 1
  for (auto quad = thread_group.first_quad(); quad < thread_group.n_quads; quad += Threads) {
    const Quad<Real> means = thread_group.load(mean, quad),
                     log_vars = thread_group.load(log_var, quad);
    Quad<Real> by_mean = {}, by_log_var = {};
#pragma unroll 1
    for (int turn = 0; turn < items.n_turns(); ++turn) {
      const Index item = items.item(thread_group.index, turn);
      if (Many && item >= items.count()) break;
      const ObservedQuad<Real> point = {thread_group.load(z + item * z_step * n_dims, quad)};
      const Real weight = grad[item * grad_step];
      Quad<Real> by_z;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Slopes<Real> slopes = point.slopes(i, weight, means[i], log_vars[i]);
        by_z[i] = -slopes.mean;
        by_mean[i] += slopes.mean;
        by_log_var[i] += slopes.log_var;
        suspect += taint(point.score(0, i, means[i], log_vars[i]) + weight);
      }
      thread_group.deposit(grad_z + item * n_dims, quad, by_z, flag);
    }
    thread_group.deposit(grad_mean + thread_group.index * n_dims, quad, by_mean, flag);
    thread_group.deposit(grad_log_var + thread_group.index * n_dims, quad, by_log_var, flag);
  }
  if (isnan(suspect)) raise_flag(flag);
}
