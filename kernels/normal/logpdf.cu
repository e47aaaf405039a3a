// The log density of each point under a diagonal Gaussian. NaN in z is marginalised.
//
// Launch: a thread group per item. Reference: _reparameterised._reference.draws.logpdf.

#include "normal/rows.cuh"

template <typename Real, int Threads, bool Packed, bool Many>
__global__ void __launch_bounds__(kBlockSize<Threads>)
    logpdf(const Real* __restrict__ z, Index z_step,              // (items or 1, D)
           const Real* __restrict__ mean, Index mean_step,        // (rows or 1, D)
           const Real* __restrict__ log_var, Index log_var_step,  // (rows or 1, D)
           Real* __restrict__ log_density,                        // (items,)
           Items<Many> items, Index n_dims, int* flag) {
  const RowThreadGroup<Real, Threads, Packed> thread_group(items, n_dims);
  z += thread_group.index * z_step * n_dims;
  mean += items.row(thread_group.index) * mean_step * n_dims;
  log_var += items.row(thread_group.index) * log_var_step * n_dims;

  double total = 0;
#pragma unroll 2
  for (auto quad = thread_group.first_quad(); quad < thread_group.n_quads; quad += Threads) {
    const Quad<Real> point = thread_group.load(z, quad);
    const Quad<Real> means = thread_group.load(mean, quad),
                     log_vars = thread_group.load(log_var, quad);
    Real part = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (thread_group.holds(quad, i)) part += observed_deviance(point[i], means[i], log_vars[i]);
    }
    total += part;
  }

  const Real result = Real(-0.5) * thread_group.sum(total);
  if (!thread_group.writes_total()) return;
  log_density[thread_group.index] = result;
  if (!isfinite(result)) raise_flag(flag);
}
