// Draws and their log densities if `Drawn`, and otherwise the log densities of given points, under
// a Gaussian or a mixture with Cholesky factors.
//
// Launch: a team per item. Reference: normal._reference.draws.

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
               unsigned char* workspace, Index team_bytes, Items<true> items, Index n_components,
               Index n_dims, Uint64 key, int* flag) {
  const Team<Threads> team(items);
  const Index start = items.row(team.index) * n_components;
  Correlated<Real, Threads> model = {
      mean + start * mean_step * n_dims,
      Factor<Real, Threads>{cholesky, int(n_dims), true} + start * factor_step, int(n_components),
      team_vectors<Threads>(workspace, team_bytes)};
  if (items.part(team.index) == 0) model.inspect(flag);
  const Real only_logit = 0;
  const Logits<Real, Threads> choice(logits ? logits + start * logits_step : &only_logit,
                                     n_components);
  const double normaliser = choice.normaliser();

  z += team.index * z_step * n_dims;
  if constexpr (Drawn) {
    const Source source = items.source(team.index, key);
    model.draw(source, choice.choose(source));
    for_own<Threads>(team.live ? model.n() : 0,
                     [&](int j) { z[j] = model.centre[j] + model.offset()[j]; });
  } else {
    model.observe(z);
  }
  const Real result = model.weigh(choice, normaliser, flag);

  if (!team.writes_total()) return;
  log_density[team.index] = result;
  if (components) components[team.index] = model.own;
  if (weights) weights[team.index] = exp(choice.exact(model.own)) / normaliser;
  if (!isfinite(result)) raise_flag(flag);
}
