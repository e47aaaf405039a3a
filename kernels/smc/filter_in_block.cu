// A whole particle filter in one block: every step moves, weighs and resamples on chip.
//
// Thread i holds particles i * Own, ..., i * Own + Own - 1 in registers. To resample, each particle
// marks where its offspring start, and a running maximum over the marks names the ancestors.
//
// Launch: a block per filter. Reference: smc._reference.advance.

#include "common/block.cuh"
#include "common/workspace.cuh"
#include "smc/model.cuh"
#include "smc/systematic.cuh"

template <typename Real, int D, int Own, int MaxWarps>
struct Cloud {
  using State = Vector<Real, D>;
  State states[Own];
  Real log_weights[Own];  // -inf for the particles past the last
  int n_particles;

  // What `weigh` leaves: the weights over the largest of them, and their sums.
  Real weights[Own];
  Real inverse_total, ess;
  State mean;

  __device__ static int particle(int u) { return threadIdx.x * Own + u; }

  // Where a particle lies in shared memory, so that a warp's accesses are consecutive.
  __device__ static int slot(unsigned particle) {
    return particle % Own * blockDim.x + particle / Own;
  }

  __device__ void weigh_equally() {
    const Real equal = -log(Real(n_particles));
#pragma unroll
    for (int u = 0; u < Own; ++u)
      log_weights[u] = particle(u) < n_particles ? equal : -infinity<Real>();
  }

  // By way of shared memory, which a loop can index, so that the model's code is there only once.
  template <typename Model>
  __device__ void draw_initial(const Model& model, const Draws& draws) {
    State* drawn = dynamic_shared<State>();
#pragma unroll 1
    for (int u = 0; u < Own; ++u) {
      model.initial(states[0], {draws, unsigned(particle(u)), kInitialStep});
      drawn[slot(particle(u))] = states[0];
    }
#pragma unroll
    for (int u = 0; u < Own; ++u) states[u] = drawn[slot(particle(u))];
  }

  // Normalises the log weights and returns the log of their former total. Zero weights stay zero.
  __device__ double weigh() {
    __shared__ Real peaks[MaxWarps];
    __shared__ Real partial_sums[MaxWarps][next_power_of_two(D + 2)];
    Real peak = -Limits<Real>::kHuge;
#pragma unroll
    for (int u = 0; u < Own; ++u) peak = max(peak, log_weights[u]);
    peak = block_max(peak, peaks);

    Real sums[next_power_of_two(D + 2)] = {};
#pragma unroll
    for (int u = 0; u < Own; ++u) {
      weights[u] = fast_exp(log_weights[u] -= peak);
#pragma unroll
      for (int d = 0; d < D; ++d) sums[d] += weights[u] * states[u][d];
      sums[D] += weights[u];
      sums[D + 1] += square(weights[u]);
    }
    const Real own_sum = block_transposed_sum(sums, partial_sums);
#pragma unroll
    for (int i = 0; i < D + 2; ++i) sums[i] = __shfl_sync(kAllLanes, own_sum, i);

    // A state that has overflowed fails the filter, even if its weight is zero.
#pragma unroll
    for (int d = 0; d < D; ++d) sums[D] += 0 * sums[d];
    const Real total = sums[D], log_total = log(total);
    inverse_total = 1 / total;
    ess = fast_divide(square(total), sums[D + 1]);
#pragma unroll
    for (int d = 0; d < D; ++d) mean[d] = sums[d] * inverse_total;
#pragma unroll
    for (int u = 0; u < Own; ++u) log_weights[u] -= total == 0 ? 0 : log_total;
    return double(peak) + log_total;
  }

  // Lane d gets dimension d's. A second pass, about the mean, so a cloud far from zero loses
  // nothing.
  __device__ Real variance() const {
    __shared__ Real partial_sums[MaxWarps][next_power_of_two(D)];
    Real sums[next_power_of_two(D)] = {};
#pragma unroll
    for (int u = 0; u < Own; ++u) {
#pragma unroll
      for (int d = 0; d < D; ++d) sums[d] += weights[u] * square(states[u][d] - mean[d]);
    }
    return block_transposed_sum(sums, partial_sums) * inverse_total;
  }

  __device__ void resample(const Draws& draws, unsigned step) {
    __shared__ Uint64 warp_totals[MaxWarps];
    __shared__ int warp_marks[MaxWarps];
    State* parents = dynamic_shared<State>();
    int* marks = reinterpret_cast<int*>(parents + Own * blockDim.x);

    Uint64 running[Own];
#pragma unroll
    for (int u = 0; u < Own; ++u) {
      running[u] = fixed_point(weights[u], inverse_total) + (u > 0 ? running[u - 1] : 0);
      parents[slot(particle(u))] = states[u];
      marks[slot(particle(u))] = 0;
    }
    const Scan<Uint64> sums = block_scan(running[Own - 1], Sum(), warp_totals);

    const Comb comb(sums.total, n_particles, draws, step);
    int start = comb.offspring(sums.before);
#pragma unroll
    for (int u = 0; u < Own; ++u) {
      const int end = comb.offspring(sums.before + running[u]);
      if (end > start) marks[slot(start)] = particle(u);
      start = end;
    }
    __syncthreads();

    int ancestors[Own];
#pragma unroll
    for (int u = 0; u < Own; ++u) {
      ancestors[u] = max(marks[slot(particle(u))], u > 0 ? ancestors[u - 1] : 0);
    }
    const int earlier = block_scan(ancestors[Own - 1], Max(), warp_marks).before;
#pragma unroll
    for (int u = 0; u < Own; ++u) states[u] = parents[slot(max(earlier, ancestors[u]))];
    weigh_equally();
  }
};

template <typename Model, int Own, int MaxThreads, int Resident,
          typename Real = typename Model::Real>
__global__ void __launch_bounds__(MaxThreads, Resident)
    filter_in_block(const Real* __restrict__ parameters, const double* __restrict__ exact,
                    Index model_step,
                    const Real* __restrict__ observations,  // (members or 1, T, E)
                    Index observations_step,
                    const Real* __restrict__ particles_in,  // (members or 1, P, D) or null
                    Index particles_step,
                    const Real* __restrict__ log_weights_in,  // (members or 1, P) or null
                    Index log_weights_step,
                    double* __restrict__ log_likelihood,  // (members,)
                    Real* __restrict__ means,             // (members, T, D)
                    Real* __restrict__ variances,         // (members, T, D)
                    Real* __restrict__ ess,               // (members, T)
                    Real* __restrict__ particles_out,     // (members, P, D) or null
                    Real* __restrict__ log_weights_out,   // (members, P) or null
                    double* workspace, Index n_steps, Index n_particles, Index first_step,
                    Index first_member, Uint64 key, double resample_below, double collapsed_below,
                    int* flag) {
  constexpr int D = Model::kStateSize, E = Model::kObservationSize;
  const Index member = blockIdx.x;
  const Model model = Model::of(parameters, exact, member * model_step);
  const Draws draws = {key, first_member + member};
  observations += member * observations_step * n_steps * E;

  Cloud<Real, D, Own, MaxThreads / kWarpSize> cloud;
  cloud.n_particles = int(n_particles);
  cloud.weigh_equally();
  if (particles_in) {
#pragma unroll
    for (int u = 0; u < Own; ++u) {
      const Index p = min(Index(cloud.particle(u)), n_particles - 1);
      cloud.states[u] =
          load_vector<D>(particles_in + (member * particles_step * n_particles + p) * D);
      if (cloud.particle(u) == p) {
        cloud.log_weights[u] = log_weights_in[member * log_weights_step * n_particles + p];
      }
    }
    cloud.weigh();
  } else {
    cloud.draw_initial(model, draws);
  }

  double total = 0;
  bool suspect = false;
#pragma unroll 1
  for (Index i = 0; i < n_steps; ++i) {
    const unsigned step = unsigned(first_step + i);
    const auto observation = model.observe(observations + i * E, workspace);
#pragma unroll
    for (int u = 0; u < Own; ++u) {
      model.transition(cloud.states[u], {draws, unsigned(cloud.particle(u)), step});
      cloud.log_weights[u] += model.log_weight(cloud.states[u], observation);
    }
    total += cloud.weigh() + observation.log_constant;
    const Real variance = cloud.variance();
    const Index at = member * n_steps + i;
    if (threadIdx.x < D) variances[at * D + threadIdx.x] = variance;
    if (threadIdx.x == 0) {
      store_vector(means + at * D, cloud.mean);
      ess[at] = cloud.ess;
      suspect |= !(cloud.ess >= Real(collapsed_below)) || !model.resolves(cloud.mean);
    }
    if (cloud.ess < Real(resample_below)) cloud.resample(draws, step);
  }

  if (threadIdx.x == 0) log_likelihood[member] = total;
  if (suspect) raise_flag(flag);
  if (!particles_out) return;
#pragma unroll
  for (int u = 0; u < Own; ++u) {
    const Index at = member * n_particles + cloud.particle(u);
    if (cloud.particle(u) >= n_particles) break;
    store_vector(particles_out + at * D, cloud.states[u]);
    log_weights_out[at] = cloud.log_weights[u];
  }
}
