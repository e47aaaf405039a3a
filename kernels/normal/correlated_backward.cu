// mixture_backward.cu for a Gaussian or a mixture with Cholesky factors. With u = L^-1 (z - mean)
// and v = L^-T u, a log density's slopes are v for the mean, -v for z, and v u^T - diag(1 / L) for
// L.
//
// Launch: a thread group per part of a row. Reference: _reparameterised._reference.gradients.

#include "normal/correlated.cuh"

template <typename Real, int Threads, bool Drawn>
__global__ void __launch_bounds__(kBlockSize<Threads>) correlated_backward(
    const Real* __restrict__ given, Index given_step,  // (items or 1, D): grad_z if Drawn, else z
    const Real* __restrict__ grad_log_q, Index grad_log_q_step,  // (items or 1,)
    const Real* __restrict__ mean, Index mean_step,              // (rows or 1, K, D)
    const Real* __restrict__ cholesky, Index factor_step,        // (rows or 1, K, D, D)
    const Real* __restrict__ logits, Index logits_step,          // (rows or 1, K), or null
    const Real* __restrict__ payoffs, Index payoffs_step,        // as in Rewards
    const double* __restrict__ totals, Index totals_step, Index n_samples,
    Real* __restrict__ grad_z,         // (items, D), unless Drawn
    Real* __restrict__ grad_mean,      // (thread groups, K, D)
    Real* __restrict__ grad_cholesky,  // (thread groups, K, D, D)
    double* __restrict__ grad_logits,  // (thread groups, K), or null
    unsigned char* workspace, Index group_bytes, Items<true> items, Index n_components,
    Index n_dims, Uint64 key, Index path_only, int* flag) {
  ThreadGroup<Threads> thread_group(items);
  const int n = int(n_dims);
  const Index start = items.row(thread_group.index) * n_components,
              own_start = thread_group.index * n_components;
  Correlated<Real, Threads> model = {
      mean + start * mean_step * n, Factor<Real, Threads>{cholesky, n, true} + start * factor_step,
      int(n_components), group_vectors<Threads>(workspace, group_bytes)};
  if (items.part(thread_group.index) == 0) model.inspect(flag);
  const Real only_logit = 0;
  const Logits<Real, Threads> choice(logits ? logits + start * logits_step : &only_logit,
                                     n_components);
  const double normaliser = choice.normaliser();
  const Rewards<Real> rewards = {payoffs, payoffs_step, totals, totals_step, n_samples};
  double *u = model.whitened(), *v = model.vector(3), *by_z = model.vector(4);

#pragma unroll 1
  for (int turn = 0; turn < items.n_turns(); ++turn) {
    const Index item = thread_group.take_turn(items, turn);
    const Gradient<Real, Threads> by_mean = {
        thread_group.live ? grad_mean + own_start * n : nullptr, flag};
    const Gradient<Real, Threads> by_factor = {
        thread_group.live ? grad_cholesky + own_start * n * n : nullptr, flag};
    if (turn == 0) by_mean.clear(model.n_components, n), by_factor.clear(model.n_components * n, n);

    const Real* own_given = given + item * given_step * n;
    const double upstream = grad_log_q[item * grad_log_q_step];
    if constexpr (Drawn) {
      const Source source = items.source(item, key);
      model.draw(source, choice.choose(source));
    } else {
      model.observe(own_given);
    }
    model.weigh(choice, normaliser, flag);
    for_own<Threads>(n, [&](int j) { by_z[j] = Drawn ? own_given[j] : 0; });

#pragma unroll 1
    for (int k = 0; k < model.n_components; ++k) {
      // What a draw's own density gives its mean, directly and through z, cancels on paper.
      const double weight = upstream * model.shares()[k];
      const bool counts = weight != 0 && (k != model.own || path_only);
      model.whiten(k);
      for_own<Threads>(n, [&](int j) { v[j] = u[j] = counts ? u[j] : 0; });
      (model.factors + k).solve_transposed(v);
      for_own<Threads>(n, [&](int j) { by_z[j] -= weight * v[j]; });
      if (path_only) continue;
      by_mean.add_vector(Index(k) * n, n, weight, v);
      by_factor.add_outer(Index(k) * n * n, model.factors + k, weight, v, u, -weight);
    }

    double reward = 0;
    if constexpr (Drawn) {
      const Index own = model.own;
      by_mean.add_vector(own * n, n, 1, by_z);
      by_factor.add_outer(own * n * n, model.factors + own, 1, by_z, model.noise(), 0);
      reward = rewards.of(items, item, exp(choice.exact(own)) / normaliser);
    } else {
      const Gradient<Real, Threads> by_point = {thread_group.live ? grad_z + item * n : nullptr,
                                                flag};
      by_point.clear(1, n);
      by_point.add_vector(0, n, 1, by_z);
    }
    if (thread_group.live && grad_logits) {
      choice.deposit(grad_logits + own_start, turn > 0, normaliser, path_only ? 0 : upstream,
                     model.shares(), reward, model.own, flag);
    }
    __syncwarp();
  }
}
