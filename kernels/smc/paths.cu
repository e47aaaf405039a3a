// Paths drawn backwards through a filter's history, and their moments.
//
// A Density has `Real`, `Parameter`, kParameters, kColumns, `prepare(parameters, data, t)` and
// `operator()(next, state)`: the log density of moving from `state` to `next` at step t, up to a
// constant. Lineage stands in for one where paths follow the ancestors.
//
// Reference: smc._reference.paths.

#include "common/warp.cuh"
#include "smc/model.cuh"

template <typename Precision>
struct Lineage {
  using Real = Precision;
  using Parameter = double;
  static constexpr int kParameters = 0, kColumns = 0;
  __device__ void prepare(const Parameter*, const double*, double) {}
  __device__ Real operator()(const Real*, const Real*) const { return 0; }
};

// The first particle at which the running sum of exp(score) passes `place` of the total, or -1 if
// there is no such sum. The whole warp calls it.
template <typename Real, typename Score>
__device__ int warp_choose(Score score, int n_particles, double place) {
  Real own_peak = -Limits<Real>::kHuge;
  double total = 0;
  for (int p = lane_index(); p < n_particles; p += kWarpSize) {
    const Real value = score(p);
    if (value > own_peak) total *= fast_exp(own_peak - value), own_peak = value;
    total += fast_exp(value - own_peak);
  }
  const Real peak = warp_reduce(own_peak, Max());
  total = warp_reduce(total * fast_exp(own_peak - peak), Sum());
  if (!(total > 0)) return -1;

  double rest = place * total;
  int chosen = -1;
  for (int first = 0; first < n_particles && rest >= 0; first += kWarpSize) {
    const int p = first + lane_index();
    const Real weight = p < n_particles ? fast_exp(score(p) - peak) : 0;
    const Real running = warp_inclusive_scan(weight, Sum());
    // If rounding leaves some of the total over, the last with any weight stays chosen.
    const unsigned possible = __ballot_sync(kAllLanes, weight > 0);
    const unsigned past = __ballot_sync(kAllLanes, weight > 0 && running > rest);
    if (past) return first + __ffs(past) - 1;
    if (possible) chosen = first + 31 - __clz(possible);
    rest -= __shfl_sync(kAllLanes, running, kWarpSize - 1);
  }
  return chosen;
}

// Launch: a warp per path, for the steps from `stop` - 1 back to `first`. Until the last launch,
// `origins` holds each path's particle at `first`.
template <typename Density, typename Real = typename Density::Real>
__global__ void draw_paths(const typename Density::Parameter* __restrict__ parameters,
                           Index model_step,
                           const double* __restrict__ data,  // (members or 1, T, kColumns)
                           Index data_step,
                           const Real* __restrict__ particles,    // (members, T, P, D)
                           const Real* __restrict__ log_weights,  // (members, T, P)
                           const int* __restrict__ ancestors,     // (members, T, P) for a Lineage
                           const double* __restrict__ log_likelihood,  // (members,)
                           Real* __restrict__ paths,                   // (members, T, M, D)
                           int* __restrict__ origins,  // (members, M): the particle at step 0
                           const StepRange* step_ranges, Rules rules, Uint64 key, Index n_members,
                           Index n_paths, Index n_dims, Index first, Index stop) {
  const Index warp = global_thread_index() / kWarpSize, member = warp / n_paths;
  if (member >= n_members) return;
  const Index path = warp % n_paths, n_particles = rules.n_particles;
  const StepRange step_range = StepRange::of(step_ranges, member, rules.step_range);
  const Draws draws = {key, rules.first_member + member};
  parameters += member * model_step * Density::kParameters;
  data += member * data_step * rules.step_range.n_steps * Density::kColumns;

  int chosen = stop < step_range.n_steps          ? origins[warp]
               : isfinite(log_likelihood[member]) ? 0
                                                  : -1;
  __syncwarp();
  for (Index i = min(stop, step_range.n_steps) - 1; i >= first; --i) {
    const Index at = member * rules.step_range.n_steps + i, t = step_range.first_step + i;
    const Real *states = particles + at * n_particles * n_dims,
               *weights = log_weights + at * n_particles;
    const Words words = draws.words(unsigned(path), unsigned(t), Site::kPath);
    const double place = (words[0] + uniform<double>(words[1])) * 0x1p-32;
    const bool last = i == step_range.n_steps - 1;
    if (chosen >= 0 && last) {
      chosen = warp_choose<Real>([&](int p) { return weights[p]; }, n_particles, place);
    } else if (chosen >= 0 && ancestors) {
      chosen = ancestors[at * n_particles + chosen];
    } else if (chosen >= 0) {
      Density density;
      density.prepare(parameters, data + (i + 1) * Density::kColumns, double(t + 1));
      const Real* next = states + (n_particles + chosen) * n_dims;
      const auto score = [&](int p) { return weights[p] + density(next, states + p * n_dims); };
      chosen = warp_choose<Real>(score, n_particles, place);
    }
    for (Index d = lane_index(); d < n_dims; d += kWarpSize) {
      paths[(at * n_paths + path) * n_dims + d] =
          chosen < 0 ? not_a_number<Real>() : states[chosen * n_dims + d];
    }
  }
  if (lane_index() == 0) origins[warp] = chosen;
}

// Launch: a warp per step and dimension.
template <typename Real>
__global__ void summarise_paths(const Real* __restrict__ paths,  // (steps, M, D)
                                Real* __restrict__ means,        // (steps, D)
                                Real* __restrict__ variances,    // (steps, D)
                                Index n_steps, Index n_paths, Index n_dims) {
  const Index at = global_thread_index() / kWarpSize;
  if (at >= n_steps * n_dims) return;
  paths += at / n_dims * n_paths * n_dims + at % n_dims;
  const auto average = [&](auto term) {
    double total = 0;
    for (Index m = lane_index(); m < n_paths; m += kWarpSize) total += term(paths[m * n_dims]);
    return warp_reduce(total, Sum()) / n_paths;
  };
  const double mean = average([](double x) { return x; });
  const double variance = average([&](double x) { return square(x - mean); });
  if (lane_index() == 0) means[at] = Real(mean), variances[at] = Real(variance);
}
