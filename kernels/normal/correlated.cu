// Draws and their log densities if `Drawn`, and otherwise the log densities of given points, under
// a Gaussian or a mixture with Cholesky factors.
//
// Launch: a thread group per item. Reference: _reparameterised._reference.draws.

#include "normal/correlated.cuh"

template <typename Real, int Threads, bool Drawn>
__global__ void __launch_bounds__(kBlockSize<Threads>)
    correlated(Real* __restrict__ z, Index z_step,                    // (items or 1, D)
               const Real* __restrict__ mean, Index mean_step,        // (rows or 1, K, D)
               const Real* __restrict__ cholesky, Index factor_step,  // (rows or 1, K, D, D)
               const Real* __restrict__ logits, Index logits_step,    // (rows or 1, K), or null
               Real* __restrict__ log_density,                        // (items,)
               Index* __restrict__ components,                        // (items,), or null
               Real* __restrict__ weights,                            // (items,), or null
               unsigned char* workspace, Index group_bytes, Items<true> items, Index n_components,
               Index n_dims, Uint64 key, int* flag) {
  const ThreadGroup<Threads> thread_group(items);
  const Index start = items.row(thread_group.index) * n_components;
  Correlated<Real, Threads> model = {
      mean + start * mean_step * n_dims,
      Factor<Real, Threads>{cholesky, int(n_dims), true} + start * factor_step, int(n_components),
      group_vectors<Threads>(workspace, group_bytes)};
  if (items.part(thread_group.index) == 0) model.inspect(flag);
  const Real only_logit = 0;
  const Logits<Real, Threads> choice(logits ? logits + start * logits_step : &only_logit,
                                     n_components);
  const double normaliser = choice.normaliser();

  z += thread_group.index * z_step * n_dims;
  if constexpr (Drawn) {
    const Source source = items.source(thread_group.index, key);
    model.draw(source, choice.choose(source));
    for_own<Threads>(thread_group.live ? model.n() : 0,
                     [&](int j) { z[j] = model.centre[j] + model.offset()[j]; });
  } else {
    model.observe(z);
  }
  const Real result = model.weigh(choice, normaliser, flag);

  if (!thread_group.writes_total()) return;
  log_density[thread_group.index] = result;
  if (components) components[thread_group.index] = model.own;
  if (weights) weights[thread_group.index] = exp(choice.exact(model.own)) / normaliser;
  if (!isfinite(result)) raise_flag(flag);
}
