// A whole particle filter in one block: every step moves, weighs and resamples on chip.
//
// Thread i holds particles i * Own, ..., i * Own + Own - 1 in registers.
//
// Launch: a block per filter. Reference: smc._reference.advance.

#include "common/workspace.cuh"
#include "smc/cloud.cuh"
#include "smc/resampling.cuh"

// Dynamic shared memory has a State for each particle, then an int or a Share.
template <typename Real, int D, int Own, int MaxWarps>
struct WholeCloud : Cloud<Real, D, Own, MaxWarps> {
  using State = Vector<Real, D>;

  // Where a particle lies in shared memory, so that a warp's accesses are consecutive.
  __device__ static int slot(unsigned particle) {
    return particle % Own * blockDim.x + particle / Own;
  }

  __device__ static int own_slot(int u) { return u * blockDim.x + threadIdx.x; }

  template <typename T>
  __device__ static T* after_states() {
    return reinterpret_cast<T*>(dynamic_shared<State>() + Own * blockDim.x);
  }

  // Each particle marks where its offspring start.
  __device__ void comb(int (&ancestors)[Own], const Draws& draws, unsigned step) const {
    __shared__ Uint64 warp_totals[MaxWarps];
    __shared__ int warp_marks[MaxWarps];
    int* marks = after_states<int>();
    Uint64 running[Own];
#pragma unroll
    for (int u = 0; u < Own; ++u) {
      running[u] =
          fixed_point(this->weights[u], this->inverse_total) + (u > 0 ? running[u - 1] : 0);
      marks[own_slot(u)] = 0;
    }
    const Scan<Uint64> sums = block_scan(running[Own - 1], Sum(), warp_totals);

    const Comb comb(sums.total, this->n_particles, draws, step);
    int start = comb.offspring(sums.before);
#pragma unroll
    for (int u = 0; u < Own; ++u) {
      const int end = comb.offspring(sums.before + running[u]);
      if (end > start) marks[slot(start)] = this->place(u);
      start = end;
    }
    __syncthreads();

#pragma unroll
    for (int u = 0; u < Own; ++u) ancestors[u] = marks[own_slot(u)];
    spread_marks(ancestors, warp_marks);
  }

  // Each new particle searches the running sums.
  __device__ void draw_lots(int (&ancestors)[Own], const Lottery& lottery) const {
    __shared__ Uint64 warp_totals[2][MaxWarps];
    Uint64 *chances = after_states<Uint64>(), *copies = chances + Own * blockDim.x;
    Share own = {};
#pragma unroll
    for (int u = 0; u < Own; ++u) {
      const Share share = lottery.share(this->weights[u], this->total);
      chances[this->place(u)] = own.chance += share.chance;
      copies[this->place(u)] = own.copies += share.copies;
    }
    const Scan<Uint64> chance = block_scan(own.chance, Sum(), warp_totals[0]);
    const Scan<Uint64> certain = block_scan(own.copies, Sum(), warp_totals[1]);
#pragma unroll
    for (int u = 0; u < Own; ++u) {
      chances[this->place(u)] += chance.before;
      copies[this->place(u)] += certain.before;
    }
    __syncthreads();
#pragma unroll
    for (int u = 0; u < Own; ++u) {
      const Tooth tooth = lottery.tooth(this->particle(u), {chance.total, certain.total});
      ancestors[u] =
          first_above(tooth.among_copies ? copies : chances, this->n_particles, tooth.sum);
    }
  }

  template <bool Systematic>
  __device__ void resample(int (&ancestors)[Own], int method, const Draws& draws, unsigned step) {
    State* parents = dynamic_shared<State>();
#pragma unroll
    for (int u = 0; u < Own; ++u) parents[own_slot(u)] = this->states[u];
    if constexpr (Systematic) {
      comb(ancestors, draws, step);
    } else {
      draw_lots(ancestors, {method, this->n_particles, draws, step});
    }
#pragma unroll
    for (int u = 0; u < Own; ++u) this->states[u] = parents[slot(ancestors[u])];
    this->weigh_equally();
  }
};

// Only a General instance keeps a history, or resamples other than systematically. The results of
// the steps are null or not together, and so is the history.
template <typename Model, int Own, int MaxThreads, int Resident, bool General,
          typename Real = typename Model::Real>
__global__ void __launch_bounds__(MaxThreads, Resident)
    filter_in_block(const Real* __restrict__ parameters, const double* __restrict__ exact,
                    const Real* __restrict__ limits,  // (members or 1, D)
                    Index model_step,
                    const typename Model::Datum* __restrict__ rows,  // (members or 1, T, kRowSize)
                    Index rows_step,
                    const Real* __restrict__ particles_in,  // (members or 1, P, D) or null
                    Index particles_step,
                    const Real* __restrict__ log_weights_in,  // (members or 1, P)
                    Index log_weights_step, Index normalised,
                    double* __restrict__ log_likelihood,  // (members,)
                    double* __restrict__ increments,      // (members, T)
                    Real* __restrict__ means,             // (members, T, D)
                    Real* __restrict__ variances,         // (members, T, D)
                    Real* __restrict__ sizes,             // (members, T)
                    Real* __restrict__ particles_out,     // (members, P, D) or null
                    Real* __restrict__ log_weights_out,   // (members, P)
                    Real* __restrict__ past_particles,    // (members, T, P, D)
                    Real* __restrict__ past_log_weights,  // (members, T, P)
                    int* __restrict__ past_ancestors,     // (members, T, P)
                    double* workspace, const StepRange* step_ranges, Rules rules, Uint64 key,
                    int* flag) {
  constexpr int D = Model::kStateSize;
  const Index member = blockIdx.x, n_particles = rules.n_particles;
  const Model model = Model::of(parameters, exact, member * model_step);
  const Draws draws = {key, rules.first_member + member};
  const StepRange step_range = StepRange::of(step_ranges, member, rules.step_range);
  rows += member * rows_step * rules.step_range.n_steps * Model::kRowSize;

  WholeCloud<Real, D, Own, MaxThreads / kWarpSize> cloud = {};
  cloud.first = threadIdx.x * Own, cloud.stride = 1, cloud.n_particles = int(n_particles);
  cloud.weigh_equally();
  if (particles_in) {
#pragma unroll
    for (int u = 0; u < Own; ++u) {
      const Index p = cloud.particle(u);
      cloud.states[u] =
          load_vector<D>(particles_in + (member * particles_step * n_particles + p) * D);
      if (!cloud.holds(u)) continue;
      cloud.log_weights[u] = log_weights_in[member * log_weights_step * n_particles + p];
    }
    if (!normalised) {
      cloud.weigh();
      cloud.normalise();
    }
  } else {
    cloud.template for_each<1>([&](typename Model::State& state, Real&, unsigned particle) {
      model.initial(state, {draws, particle, kInitialStep});
    });
  }

  double total = 0;
  bool suspect = false;
#pragma unroll 1
  for (Index i = 0; i < step_range.n_steps; ++i) {
    const unsigned step = unsigned(step_range.first_step + i);
    const Index at = member * rules.step_range.n_steps + i;
    const auto observation = model.observe(rows + i * Model::kRowSize, workspace);
    cloud.move(model, observation, draws, step);
    cloud.weigh();
    const double increment = cloud.normalise() + observation.log_constant;
    const Real size = fast_divide(square(cloud.total), cloud.squares);
    total += increment;
    if (means) {
      const Real variance = cloud.variance();
      if (threadIdx.x < D) {
        means[at * D + threadIdx.x] = cloud.own_mean;
        variances[at * D + threadIdx.x] = variance;
        suspect |= !(size >= Real(rules.collapsed_below));
        suspect |= !rules.resolves(cloud.own_mean, variance,
                                   limits[member * model_step * D + threadIdx.x]);
      }
      if (threadIdx.x == 0) increments[at] = increment, sizes[at] = size;
    }

    const bool recording = General && past_particles,
               resampling = size < Real(rules.resample_below);
    if (recording) {
      cloud.store(past_particles + at * n_particles * D, past_log_weights + at * n_particles);
    }
    int ancestors[Own];
    if (resampling && (!General || rules.method == kSystematic)) {
      cloud.template resample<true>(ancestors, kSystematic, draws, step);
    } else if (resampling) {
      cloud.template resample<false>(ancestors, int(rules.method), draws, step);
    }
#pragma unroll
    for (int u = 0; u < Own; ++u) {
      if (!recording || !cloud.holds(u)) break;
      past_ancestors[at * n_particles + cloud.place(u)] =
          resampling ? ancestors[u] : cloud.place(u);
    }
  }

  if (threadIdx.x == 0) log_likelihood[member] = total;
  if (suspect) raise_flag(flag);
  if (!particles_out) return;
  cloud.store(particles_out + member * n_particles * D, log_weights_out + member * n_particles);
}
