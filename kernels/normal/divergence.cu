// KL(q || p) between diagonal Gaussians, or if `Backward` its gradients. In each dimension it is
// (r - 1 - log r + u^2) / 2, where r is the ratio of the variances and u the standardised distance.
//
// Launch: a team per row. Reference: normal._reference.closed_forms.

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
  const RowTeam<Real, Threads, Packed> team(items, n_dims);
  const Index start = team.index * n_dims;
  const Real upstream = Backward ? grad[team.index * grad_step] : 0;

  double total = 0;
#pragma unroll 2
  for (auto quad = team.first_quad(); quad < team.n_quads; quad += Threads) {
    const Quad<Real> means = team.load(mean + start * mean_step, quad);
    const Quad<Real> log_vars = team.load(log_var + start * log_var_step, quad);
    const Quad<Real> prior_means = team.load(prior_mean + start * prior_mean_step, quad);
    const Quad<Real> prior_log_vars = team.load(prior_log_var + start * prior_log_var_step, quad);
    Quad<Real> by_mean, by_log_var, by_prior_mean, by_prior_log_var;
    Real part = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Real log_ratio = log_vars[i] - prior_log_vars[i], excess = expm1(log_ratio);
      const Real distance = standardise(means[i] - prior_means[i], prior_log_vars[i]);
      if (team.holds(quad, i)) part += (excess - log_ratio) + square(distance);
      by_mean[i] = standardise(upstream * distance, prior_log_vars[i]);
      by_prior_mean[i] = -by_mean[i];
      by_log_var[i] = Real(0.5) * upstream * excess;
      by_prior_log_var[i] = Real(-0.5) * upstream * (excess + square(distance));
    }
    total += part;
    if constexpr (Backward) {
      team.deposit(grad_mean + start, quad, by_mean, flag);
      team.deposit(grad_log_var + start, quad, by_log_var, flag);
      if (grad_prior_mean) team.deposit(grad_prior_mean + start, quad, by_prior_mean, flag);
      if (grad_prior_log_var)
        team.deposit(grad_prior_log_var + start, quad, by_prior_log_var, flag);
    }
  }

  const Real result = Real(0.5) * team.sum(total);
  if (!team.writes_total()) return;
  if constexpr (!Backward) value[team.index] = result + taint(result);
  if (!isfinite(result)) raise_flag(flag);
}
