// The model's part in filters that span many blocks: the initial draw, and one step.
//
// Reference: smc._reference.advance.

#include "smc/cloud.cuh"
#include "smc/tiles.cuh"

// A warp's states on their way between its lanes and memory, where it takes 32 entries of one state
// at a time. The whole warp calls these.
template <typename Real, int D>
struct Transposer {
  static constexpr int kWidth = D < kWarpSize ? D : kWarpSize;
  Real (&tile)[kWarpSize][kWidth | 1];

  __device__ void load(Real* state, const Real* particles, Index own) const {
#pragma unroll(D <= 64 ? 2 : 1)
    for (int left = 0; left < D; left += kWarpSize) {
      const int d = min(lane_index(), min(kWarpSize, D - left) - 1);
      __syncwarp();
#pragma unroll 16
      for (int lane = 0; lane < kWarpSize; ++lane) {
        const Real value = particles[__shfl_sync(kAllLanes, own, lane) * D + left + d];
        if (d == lane_index()) tile[lane][d] = value;
      }
      __syncwarp();
#pragma unroll
      for (int j = 0; j < kWidth && left + j < D; ++j) state[left + j] = tile[lane_index()][j];
    }
  }

  // The first `count` lanes' states go one after another.
  __device__ void store(const Real* state, Real* particles, int count) const {
#pragma unroll(D <= 64 ? 2 : 1)
    for (int left = 0; left < D; left += kWarpSize) {
      __syncwarp();
#pragma unroll
      for (int j = 0; j < kWidth && left + j < D; ++j) tile[lane_index()][j] = state[left + j];
      __syncwarp();
#pragma unroll 4
      for (int lane = 0; lane < count && left + lane_index() < D; ++lane)
        particles[lane * D + left + lane_index()] = tile[lane][lane_index()];
    }
  }
};

// Launch: a thread per particle, in whole blocks per filter.
template <typename Model, typename Real = typename Model::Real>
__global__ void __launch_bounds__(kThreads)
    start(const Real* __restrict__ parameters, const double* __restrict__ exact, Index model_step,
          Real* __restrict__ particles,    // (members, P, D)
          Real* __restrict__ log_weights,  // (members, P)
          Rules rules, Uint64 key) {
  constexpr int D = Model::kStateSize;
  const unsigned blocks = ceil_div(unsigned(rules.n_particles), unsigned(kThreads));
  const Index member = blockIdx.x / blocks, p = blockIdx.x % blocks * kThreads + threadIdx.x;
  if (p >= rules.n_particles) return;
  typename Model::State state;
  const Draws draws = {key, rules.first_member + member};
  Model::of(parameters, exact, member * model_step)
      .initial(state, {draws, unsigned(p), kInitialStep});
  const Index at = member * rules.n_particles + p;
#pragma unroll(D <= 64 ? D : 4)  // A large state moves entry by entry; see model.cuh.
  for (int d = 0; d < D; ++d) particles[at * D + d] = state[d];
  log_weights[at] = -log(Real(rules.n_particles));
}

// Step `i` of the series, counted from any `origin`. A member that has no such step only has its
// last verdict applied.
//
// With Own > 0 a block holds a tile in registers, and also does the work of weigh_tiles.
// With Own = 0 the state may have any size, and a filter any number of blocks.
//
// Launch: `blocks` blocks per filter.
template <typename Model, int Own, int Resident, typename Real = typename Model::Real>
__global__ void __launch_bounds__(Own ? kTile / (Own ? Own : 1) : kThreads, Resident)
    move(const Real* __restrict__ parameters, const double* __restrict__ exact, Index model_step,
         const typename Model::Datum* __restrict__ rows,  // (members or 1, T, kRowSize)
         Index rows_step, double* workspace, const StepRange* step_ranges, Rules rules, Uint64 key,
         Index blocks,
         const int* __restrict__ ancestors,  // (members, P)
         double* __restrict__ partials,      // (members, 3 + 2 D, tiles)
         double* __restrict__ constants,     // (members,): what the log weights leave out
         const Verdict* verdicts, const Index* origin, Index i,
         const Real* __restrict__ old_particles,    // (members, P, D)
         const Real* __restrict__ old_log_weights,  // (members, P)
         Real* __restrict__ particles, Real* __restrict__ log_weights) {
  constexpr int D = Model::kStateSize;
  if (origin) i += *origin;
  const Index member = blockIdx.x / unsigned(blocks), first = member * rules.n_particles;
  const int block = blockIdx.x % unsigned(blocks), n_particles = int(rules.n_particles);
  const Model model = Model::of(parameters, exact, member * model_step);
  const Draws draws = {key, rules.first_member + member};
  const StepRange step_range = StepRange::of(step_ranges, member, rules.step_range);
  const unsigned step = unsigned(step_range.first_step + i);
  const bool moving = i < step_range.n_steps;
  const Survivors<Real> survivors(old_log_weights + first, ancestors + first,
                                  Verdict::of(verdicts, member), n_particles);
  old_particles += first * D, particles += first * D, log_weights += first;
  const auto observation = model.observe(
      rows + (member * rows_step * rules.step_range.n_steps + i) * Model::kRowSize, workspace);
  if (block == 0 && threadIdx.x == 0) constants[member] = observation.log_constant;

  if constexpr (Own == 0) {
    __shared__ Real tiles[kThreads / kWarpSize][kWarpSize][Transposer<Real, D>::kWidth | 1];
    const Transposer<Real, D> transposer = {tiles[warp_index()]};
#pragma unroll 1
    for (Index top = block * kThreads + warp_index() * kWarpSize; top < n_particles;
         top += blocks * kThreads) {
      const int count = int(min(n_particles - top, Index(kWarpSize))),
                p = top + min(lane_index(), count - 1);
      typename Model::State state;
      transposer.load(state.values, old_particles, survivors.parent(p));
      Real log_weight = survivors.log_weight(p);
      if (moving) log_weight += model.advance(state, observation, {draws, unsigned(p), step});
      transposer.store(state.values, particles + top * D, count);
      if (lane_index() < count) log_weights[p] = log_weight;
    }
  } else {
    Cloud<Real, D, Own, kTile / Own / kWarpSize> cloud;
    cloud.first = block * kTile + threadIdx.x, cloud.stride = kTile / Own;
    cloud.n_particles = n_particles;
    // In loops of their own, the loads of each kind are in flight together.
    Index parents[Own];
#pragma unroll
    for (int u = 0; u < Own; ++u) parents[u] = survivors.parent(cloud.particle(u));
#pragma unroll
    for (int u = 0; u < Own; ++u) {
      const Real log_weight = survivors.log_weight(cloud.particle(u));
      cloud.log_weights[u] = cloud.holds(u) ? log_weight : -infinity<Real>();
    }
#pragma unroll
    for (int u = 0; u < Own; ++u) cloud.states[u] = load_vector<D>(old_particles + parents[u] * D);
    if (moving) cloud.move(model, observation, draws, step);
    cloud.store(particles, log_weights);

    cloud.weigh();
    const Real variance = cloud.variance();
    partials += member * (kMomentRows + 2 * D) * blocks + block;
    if (threadIdx.x < D) {
      partials[(kMomentRows + 2 * threadIdx.x) * blocks] = cloud.own_mean;
      partials[(kMomentRows + 2 * threadIdx.x + 1) * blocks] = variance;
    }
    if (threadIdx.x > 0) return;
    partials[kPeakRow * blocks] = cloud.peak;
    partials[kTotalRow * blocks] = cloud.total;
    partials[kSquaresRow * blocks] = cloud.squares;
  }
}
