// The model's part in a filter that spans many blocks: the first particles, and moving and
// weighing.
//
// Launch: `blocks_per_member` blocks a filter. Reference: smc._reference.advance.

#include "smc/model.cuh"
#include "smc/tiles.cuh"

// A large state moves in a loop; as one vector it would be unrolled into thousands of accesses.
constexpr int kSmallState = 16;

template <int D, typename Real>
__device__ void load_state(Vector<Real, D>& state, const Real* address) {
  if constexpr (D <= kSmallState) {
    state = load_vector<D>(address);
  } else {
#pragma unroll 1
    for (int d = 0; d < D; ++d) state[d] = address[d];
  }
}

template <int D, typename Real>
__device__ void store_state(Real* address, const Vector<Real, D>& state) {
  if constexpr (D <= kSmallState) return store_vector(address, state);
#pragma unroll 1
  for (int d = 0; d < D; ++d) address[d] = state[d];
}

// Copies the given particles and weights, or else draws equally weighted ones.
template <typename Model, typename Real = typename Model::Real>
__global__ void __launch_bounds__(kThreads)
    start(const Real* __restrict__ parameters, const double* __restrict__ exact, Index model_step,
          Index n_particles, Index blocks_per_member, Index first_member, Uint64 key,
          const Real* __restrict__ particles_in, Index particles_step,      // (members or 1, P, D)
          const Real* __restrict__ log_weights_in, Index log_weights_step,  // (members or 1, P)
          Real* __restrict__ particles,                                     // (members, P, D)
          Real* __restrict__ log_weights,                                   // (members, P)
          double* __restrict__ log_likelihood) {                            // (members,)
  constexpr int D = Model::kStateSize;
  const Index member = blockIdx.x / blocks_per_member;
  const Model model = Model::of(parameters, exact, member * model_step);
  const Draws draws = {key, first_member + member};
  const Index first = blockIdx.x % blocks_per_member * kThreads + threadIdx.x;
  if (first == 0) log_likelihood[member] = 0;
#pragma unroll 1
  for (Index p = first; p < n_particles; p += blocks_per_member * kThreads) {
    const Index at = member * n_particles + p;
    if (particles_in) {
      const Real* given = particles_in + (member * particles_step * n_particles + p) * D;
      for (int d = 0; d < D; ++d) particles[at * D + d] = given[d];
      log_weights[at] = log_weights_in[member * log_weights_step * n_particles + p];
    } else {
      typename Model::State state;
      model.initial(state, {draws, unsigned(p), kInitialStep});
      store_state(particles + at * D, state);
      log_weights[at] = -log(Real(n_particles));
    }
  }
}

// Step `i` of the series, which is step `t` of the draws.
template <typename Model, typename Real = typename Model::Real>
__global__ void __launch_bounds__(kThreads)
    move(const Real* __restrict__ parameters, const double* __restrict__ exact, Index model_step,
         Index n_particles, Index blocks_per_member, Index first_member, Uint64 key,
         const Real* __restrict__ observations, Index observations_step,  // (members or 1, T, E)
         Index n_steps, Index i, Index t, double* workspace, int* flag,
         Real* __restrict__ particles,           // (members, P, D)
         Real* __restrict__ log_weights,         // (members, P)
         double* __restrict__ log_likelihood) {  // (members,)
  constexpr int D = Model::kStateSize, E = Model::kObservationSize;
  const Index member = blockIdx.x / blocks_per_member;
  const Model model = Model::of(parameters, exact, member * model_step);
  const Draws draws = {key, first_member + member};
  const auto observation =
      model.observe(observations + (member * observations_step * n_steps + i) * E, workspace);
  const Index first = blockIdx.x % blocks_per_member * kThreads + threadIdx.x;
  if (first == 0) log_likelihood[member] += observation.log_constant;
#pragma unroll 1
  for (Index p = first; p < n_particles; p += blocks_per_member * kThreads) {
    const Index at = member * n_particles + p;
    typename Model::State state;
    load_state(state, particles + at * D);
    model.transition(state, {draws, unsigned(p), unsigned(t)});
    store_state(particles + at * D, state);
    log_weights[at] += model.log_weight(state, observation);
    if (threadIdx.x == 0 && !model.resolves(state)) raise_flag(flag);
  }
}
