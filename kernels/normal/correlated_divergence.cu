// KL(q || p) where either has a Cholesky factor, L for q and P for p; or given `grad`, its
// gradients.
//
// It is the sum of |u|^2 / 2 for u = P^-1 a, over the columns a of L and the difference of the
// means, plus log det P - log det L - D / 2. With v = P^-T u, the slopes are v for a and -v u^T for
// P.
//
// Launch: a thread group per part of a row; a row's thread groups deal out its D + 1 columns as
// they would draws. Reference: _reparameterised._reference.closed_forms.

#include "normal/factor.cuh"

template <typename Real, int Threads>
__global__ void __launch_bounds__(kBlockSize<Threads>) correlated_divergence(
    const Real* __restrict__ grad, Index grad_step,                // (rows or 1,), or null
    const Real* __restrict__ mean, Index mean_step,                // (rows or 1, D)
    const Real* __restrict__ scale, Index scale_step, Index full,  // (rows or 1, D, D), or log_var
    const Real* __restrict__ prior_mean, Index prior_mean_step,    // likewise
    const Real* __restrict__ prior_scale, Index prior_scale_step, Index prior_full,
    double* __restrict__ value,           // (thread groups,), without `grad`
    Real* __restrict__ grad_mean,         // (rows, D); this and the rest with `grad`
    Real* __restrict__ grad_scale,        // (rows, D, D) or (rows, D)
    Real* __restrict__ grad_prior_mean,   // (rows, D), or null
    Real* __restrict__ grad_prior_scale,  // (thread groups, D, D) or (thread groups, D), or null
    unsigned char* workspace, Index group_bytes, Items<true> items, Index n_dims, int* flag) {
  using Sums = Gradient<Real, Threads>;
  ThreadGroup<Threads> thread_group(items);
  const int n = int(n_dims);
  const Index row = items.row(thread_group.index);
  const auto q = Factor<Real, Threads>{scale, n, bool(full)} + row * scale_step;
  const auto p = Factor<Real, Threads>{prior_scale, n, bool(prior_full)} + row * prior_scale_step;
  if (flag && items.part(thread_group.index) == 0) q.inspect(flag), p.inspect(flag);
  mean += row * mean_step * n;
  prior_mean += row * prior_mean_step * n;
  double *u = group_vectors<Threads>(workspace, group_bytes), *v = u + n;
  const bool writes_total = thread_group.writes_total();

  double total = 0;
#pragma unroll 1
  for (int turn = 0; turn < items.n_turns(); ++turn) {
    const int column = int(thread_group.take_turn(items, turn) / items.n_rows);
    const bool of_means = column == n;
    for_own<Threads>(n, [&](int i) {
      u[i] = of_means ? double(mean[i]) - prior_mean[i] : i < column ? 0 : q.at(i, column);
    });
    p.solve(u);
    const double logs = of_means ? 0 : p.log_diagonal(column) - q.log_diagonal(column) - 0.5;
    const double own = 0.5 * group_total<Threads>(n, [&](int i) { return square(u[i]); }) + logs;
    if (thread_group.live) total += own;
    if (!grad) continue;

    const double upstream = grad[row * grad_step];
    for_own<Threads>(n, [&](int i) { v[i] = u[i]; });
    p.solve_transposed(v);
    const bool wanted = thread_group.live && grad_prior_scale;
    const Sums by_prior = {wanted ? grad_prior_scale + thread_group.index * p.size() : nullptr,
                           flag};
    if (turn == 0) by_prior.clear(p.full ? n : 1, n);
    by_prior.add_outer(0, p, -upstream, v, u, of_means ? upstream : 0);

    // Each column of q's gradient, and the means', has this one thread group to write it.
    const auto write = [&](Real* values, Index place, double slope) {
      values[place] = 0;
      Sums{values, flag}.add(place, upstream * slope);
    };
    for_own<Threads>(thread_group.live ? n : 0, [&](int i) {
      if (of_means) {
        write(grad_mean, row * n + i, v[i]);
        if (grad_prior_mean) write(grad_prior_mean, row * n + i, -v[i]);
      } else if (q.full) {
        const double slope = i < column ? 0 : v[i] - (i == column ? 1 / q.at(i, i) : 0);
        write(grad_scale, (row * n + i) * n + column, slope);
      } else if (i == column) {
        write(grad_scale, row * n + i, 0.5 * (v[i] * q.at(i, i) - 1));
      }
    });
  }
  if (value && writes_total) value[thread_group.index] = total;
  if (!isfinite(total)) raise_flag(flag);
}
