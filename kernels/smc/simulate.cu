// States and observations drawn from a model.
//
// Launch: a thread per series. Reference: smc._reference.simulate.

#include "smc/model.cuh"

template <typename Model, typename Real = typename Model::Real>
__global__ void simulate(const Real* __restrict__ parameters, const double* __restrict__ exact,
                         Index model_step,
                         const double* __restrict__ data,  // (members or 1, T, columns)
                         Index data_step,
                         Real* __restrict__ states,          // (members, T, D)
                         double* __restrict__ observations,  // (members, T, E)
                         Index n_members, Index n_steps, Index first,
                         Index stop,  // the steps to take now
                         Index n_columns, Index n_observed, Index first_member, Uint64 key,
                         int* flag) {
  constexpr int D = Model::kStateSize;
  const Index member = global_thread_index();
  if (member >= n_members) return;
  const Model model = Model::of(parameters, exact, member * model_step);
  const Draws draws = {key, first_member + member};
  data += member * data_step * n_steps * n_columns;

  typename Model::State state;
  if (first == 0) model.initial(state, {draws, 0, kInitialStep});
  for (int d = 0; d < D && first > 0; ++d)
    state[d] = states[(member * n_steps + first - 1) * D + d];
  bool finite = true;
  for (Index i = first; i < stop; ++i) {
    const Index at = member * n_steps + i;
    double* observed = observations + at * n_observed;
    model.simulate(state, observed, data + i * n_columns, {draws, 0, unsigned(i)});
    for (int d = 0; d < D; ++d) finite &= isfinite(states[at * D + d] = state[d]);
    for (int e = 0; e < n_observed; ++e) finite &= isfinite(observed[e]);
  }
  if (!finite) raise_flag(flag);
}
