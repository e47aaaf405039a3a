// The gradients for the mean and log_var of a diagonal Gaussian, from those for its draws and their
// log densities. The noise is drawn again.
//
// Launch: a thread group per part of a row.
// Reference: _reparameterised._reference.gradients.sample_backward.

#include "normal/rows.cuh"

template <typename Real, int Threads, bool Packed, bool Many, bool PathOnly>
__global__ void __launch_bounds__(kBlockSize<Threads>)
    sample_backward(const Real* __restrict__ grad_z, Index grad_z_step,          // (items or 1, D)
                    const Real* __restrict__ grad_log_q, Index grad_log_q_step,  // (items or 1,)
                    const Real* __restrict__ log_var, Index log_var_step,        // (rows or 1, D)
                    Real* __restrict__ grad_mean,     // (thread groups, D)
                    Real* __restrict__ grad_log_var,  // (thread groups, D)
                    Items<Many> items, Index n_dims, Uint64 key, int* flag) {
  const RowThreadGroup<Real, Threads, Packed> thread_group(items, n_dims);
  log_var += items.row(thread_group.index) * log_var_step * n_dims;

#pragma unroll 1
  for (auto quad = thread_group.first_quad(); quad < thread_group.n_quads; quad += Threads) {
    const Quad<Real> log_vars = thread_group.load(log_var, quad);
    Quad<Real> by_mean = {}, by_log_var = {};
#pragma unroll 1
    for (int turn = 0; turn < items.n_turns(); ++turn) {
      const Index item = items.item(thread_group.index, turn);
      if (Many && item >= items.count()) break;
      const Quad<Real> upstream = thread_group.load(grad_z + item * grad_z_step * n_dims, quad);
      const Real weight = grad_log_q[item * grad_log_q_step];
      const Quad<Real> noise = items.source(item, key).template noise<Real>(quad);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const PathSlopes<Real> slopes(upstream[i], weight, noise[i], log_vars[i], PathOnly);
        by_mean[i] += slopes.mean;
        by_log_var[i] += slopes.log_var + taint(log_vars[i]);
      }
    }
    thread_group.deposit(grad_mean + thread_group.index * n_dims, quad, by_mean, flag);
    thread_group.deposit(grad_log_var + thread_group.index * n_dims, quad, by_log_var, flag);
  }
}
