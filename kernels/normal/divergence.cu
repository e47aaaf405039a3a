// KL(q || p) between diagonal Gaussians, or if `Backward` its gradients. In each dimension it is
// (r - 1 - log r + u^2) / 2, where r is the ratio of the variances and u the standardised distance.
//
// Launch: a thread group per row. Reference: _reparameterised._reference.closed_forms.

#include "normal/rows.cuh"

template <typename Real, int Threads, bool Packed, bool Backward>
__global__ void __launch_bounds__(kBlockSize<Threads>)
    divergence(const Real* __restrict__ grad, Index grad_step,        // (rows or 1,), if Backward
               const Real* __restrict__ mean, Index mean_step,        // (rows or 1, D)
               const Real* __restrict__ log_var, Index log_var_step,  // likewise, and the next two
               const Real* __restrict__ prior_mean, Index prior_mean_step,
               const Real* __restrict__ prior_log_var, Index prior_log_var_step,
               Real* __restrict__ value,      // (rows,), unless Backward
               Real* __restrict__ grad_mean,  // (rows, D), if Backward; likewise the next three
               Real* __restrict__ grad_log_var, Real* __restrict__ grad_prior_mean,
               Real* __restrict__ grad_prior_log_var, Items<false> items, Index n_dims, int* flag) {
  const RowThreadGroup<Real, Threads, Packed> thread_group(items, n_dims);
  const Index start = thread_group.index * n_dims;
  const Real upstream = Backward ? grad[thread_group.index * grad_step] : 0;

  double total = 0;
#pragma unroll 2
  for (auto quad = thread_group.first_quad(); quad < thread_group.n_quads; quad += Threads) {
    const Quad<Real> means = thread_group.load(mean + start * mean_step, quad);
    const Quad<Real> log_vars = thread_group.load(log_var + start * log_var_step, quad);
    const Quad<Real> prior_means = thread_group.load(prior_mean + start * prior_mean_step, quad);
    const Quad<Real> prior_log_vars =
        thread_group.load(prior_log_var + start * prior_log_var_step, quad);
    Quad<Real> by_mean, by_log_var, by_prior_mean, by_prior_log_var;
    Real part = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Real log_ratio = log_vars[i] - prior_log_vars[i], excess = expm1(log_ratio);
      const Real distance = standardise(means[i] - prior_means[i], prior_log_vars[i]);
      if (thread_group.holds(quad, i)) part += (excess - log_ratio) + square(distance);
      by_mean[i] = standardise(upstream * distance, prior_log_vars[i]);
      by_prior_mean[i] = -by_mean[i];
      by_log_var[i] = Real(0.5) * upstream * excess;
      by_prior_log_var[i] = Real(-0.5) * upstream * (excess + square(distance));
    }
    total += part;
    if constexpr (Backward) {
      thread_group.deposit(grad_mean + start, quad, by_mean, flag);
      thread_group.deposit(grad_log_var + start, quad, by_log_var, flag);
      if (grad_prior_mean) thread_group.deposit(grad_prior_mean + start, quad, by_prior_mean, flag);
      if (grad_prior_log_var)
        thread_group.deposit(grad_prior_log_var + start, quad, by_prior_log_var, flag);
    }
  }

  const Real result = Real(0.5) * thread_group.sum(total);
  if (!thread_group.writes_total()) return;
  if constexpr (!Backward) value[thread_group.index] = result + taint(result);
  if (!isfinite(result)) raise_flag(flag);
}
