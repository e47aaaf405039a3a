// The log density of each point under a mixture of diagonal Gaussians. NaN in z is marginalised.
//
// Launch: a thread group per item. Reference: _reparameterised._reference.draws.logpdf.

#include "normal/mixture.cuh"

template <typename Real, int Threads, bool Packed, bool Many, int Width>
__global__ void __launch_bounds__(kBlockSize<Threads>, kResident<Real, Threads>)
    mixture_logpdf(const Real* __restrict__ z, Index z_step,              // (items or 1, D)
                   const Real* __restrict__ mean, Index mean_step,        // (rows or 1, K, D)
                   const Real* __restrict__ log_var, Index log_var_step,  // (rows or 1, K, D)
                   const Real* __restrict__ logits, Index logits_step,    // (rows or 1, K)
                   Real* __restrict__ log_density,                        // (items,)
                   Items<Many> items, Index n_components, Index n_dims, int* flag) {
  const RowThreadGroup<Real, Threads, Packed> thread_group(items, n_dims);
  const Index start = items.row(thread_group.index) * n_components;
  const RowMixture<Real, Threads, Packed, Width> mixture = {
      thread_group,
      mean + start * mean_step * n_dims,
      log_var + start * log_var_step * n_dims,
      {logits + start * logits_step, n_components}};
  const auto point_at = [&](Index quad, bool) {
    return ObservedQuad<Real>{thread_group.load(z + thread_group.index * z_step * n_dims, quad)};
  };
  const Real result = mixture.log_density(point_at, flag);
  if (thread_group.writes_total()) log_density[thread_group.index] = result;
}
