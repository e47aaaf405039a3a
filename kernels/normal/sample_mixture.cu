// A component by softmax(logits) or in turn, a draw from it, and that draw's log density under the
// mixture.
//
// Launch: a thread group per item. Reference: _reparameterised._reference.draws.sample.

#include "normal/mixture.cuh"

template <typename Real, int Threads, bool Packed, bool Many, int Width>
__global__ void __launch_bounds__(kBlockSize<Threads>, kResident<Real, Threads>)
    sample_mixture(const Real* __restrict__ mean, Index mean_step,        // (rows or 1, K, D)
                   const Real* __restrict__ log_var, Index log_var_step,  // (rows or 1, K, D)
                   const Real* __restrict__ logits, Index logits_step,    // (rows or 1, K)
                   Real* __restrict__ z,                                  // (items, D)
                   Real* __restrict__ log_q,                              // (items,)
                   Index* __restrict__ components,  // (items,), unless stratified
                   Real* __restrict__ weights,      // (items,), if stratified
                   Items<Many> items, Index n_components, Index n_dims, Uint64 key, int* flag) {
  const RowThreadGroup<Real, Threads, Packed> thread_group(items, n_dims);
  const Index start = items.row(thread_group.index) * n_components;
  const RowMixture<Real, Threads, Packed, Width> mixture = {
      thread_group,
      mean + start * mean_step * n_dims,
      log_var + start * log_var_step * n_dims,
      {logits + start * logits_step, n_components}};
  const Source source = items.source(thread_group.index, key);
  const int component = mixture.logits.choose(source);

  const auto draw_at = [&](Index quad, bool first_sweep) {
    const DrawnQuad<Real> drawn = mixture.draw(source, component, quad);
    if (first_sweep) thread_group.store(z + thread_group.index * n_dims, quad, drawn.z);
    return drawn;
  };
  const Real result = mixture.log_density(draw_at, flag);
  const bool stratified = Many && items.n_strata;
  const Real weight = stratified ? mixture.logits.weight(component) : 0;

  if (!thread_group.writes_total()) return;
  log_q[thread_group.index] = result;
  if (stratified) {
    weights[thread_group.index] = weight;
  } else {
    components[thread_group.index] = component;
  }
}
