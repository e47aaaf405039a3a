// The total weight, effective sample size, mean and variance of filters that span many blocks.
//
// Reference: smc._reference.advance.

#include "smc/model.cuh"
#include "smc/resampling.cuh"
#include "smc/tiles.cuh"

// Launch: a block per tile.
template <typename Real>
__global__ void __launch_bounds__(kThreads)
    weigh_tiles(const Real* __restrict__ particles,    // (members, P, D)
                const Real* __restrict__ log_weights,  // (members, P)
                double* __restrict__ partials,         // (members, 3 + 2 D, tiles)
                Index n_particles, Index n_tiles, Index n_dims) {
  const Index member = blockIdx.x / n_tiles, tile = blockIdx.x % n_tiles;
  const Index first = member * n_particles + tile * kTile;
  const int size = int(min(n_particles - tile * kTile, Index(kTile)));
  partials += member * (kMomentRows + 2 * n_dims) * n_tiles + tile;

  Real weights[kOwn], peak = -Limits<Real>::kHuge, total = 0, squares = 0;
#pragma unroll
  for (int u = 0; u < kOwn; ++u) {
    const int p = u * kThreads + threadIdx.x;
    weights[u] = p < size ? log_weights[first + p] : -infinity<Real>();
    peak = max(peak, weights[u]);
  }
  peak = block_reduce(peak, Max());
#pragma unroll
  for (int u = 0; u < kOwn; ++u) {
    total += weights[u] = fast_exp(weights[u] - peak);
    squares += square(weights[u]);
  }
  total = block_reduce(total, Sum());
  squares = block_reduce(squares, Sum());

  for (Index d = 0; d < n_dims; ++d) {
    Real values[kOwn], mean = 0, spread = 0;
#pragma unroll
    for (int u = 0; u < kOwn; ++u) {
      const int p = u * kThreads + threadIdx.x;
      values[u] = p < size ? particles[(first + p) * n_dims + d] : 0;
      mean += weights[u] * values[u];
    }
    mean = block_reduce(mean, Sum()) / max(total, Real(1));
#pragma unroll
    for (int u = 0; u < kOwn; ++u) spread += weights[u] * square(values[u] - mean);
    spread = block_reduce(spread, Sum());
    total += 0 * mean;  // A state that is not finite fails the filter, even if its weight is zero.
    if (threadIdx.x > 0) continue;
    partials[(kMomentRows + 2 * d) * n_tiles] = mean;
    partials[(kMomentRows + 2 * d + 1) * n_tiles] = spread / total;
  }
  if (threadIdx.x > 0) return;
  partials[kPeakRow * n_tiles] = peak;
  partials[kTotalRow * n_tiles] = total;
  partials[kSquaresRow * n_tiles] = squares;
}

// One filter's partials, as a whole block reads them. A thread has a run of tiles, and takes them
// four at a time so that their loads and exponentials overlap.
struct Partials {
  static constexpr int kAtOnce = 4;
  const double* rows;
  const int n_tiles, share = ceil_div(n_tiles, int(blockDim.x));
  const int first = threadIdx.x * share, end = min(first + share, n_tiles);
  double peak = -infinity<double>();

  __device__ Partials(const double* rows, Index n_tiles) : rows(rows), n_tiles(n_tiles) {
    for_own([&](int tile, bool) { peak = max(peak, at(kPeakRow, tile)); });
    __shared__ double scratch[kMaxWarps];
    peak = block_max(peak, scratch);
  }

  // Calls `visit(tile, is_new)`. A tile that is not new repeats the last.
  template <typename Visit>
  __device__ void for_own(Visit visit) const {
    if (share == 1) return visit(min(first, n_tiles - 1), first < end);
#pragma unroll 1
    for (int top = first; top < end; top += kAtOnce) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) visit(min(top + i, end - 1), top + i < end);
    }
  }

  __device__ double at(Index row, int tile) const { return rows[row * n_tiles + tile]; }
  __device__ double scale(int tile) const { return exp_of_negative(at(kPeakRow, tile) - peak); }

  // The total weight, and the sum of term(tile, scale, weight) over the tiles that have any.
  template <typename Term>
  __device__ Vector<double, 2> sum(Term term) const {
    double sums[2] = {};
    for_own([&](int tile, bool is_new) {
      const double factor = scale(tile), weight = is_new ? factor * at(kTotalRow, tile) : 0;
      const double own = term(tile, factor, weight);
      sums[0] += weight, sums[1] += weight != 0 ? own : 0;
    });
    __shared__ double scratch[kMaxWarps][2];
    const double own = block_transposed_sum(sums, scratch);
    __syncthreads();
    return {__shfl_sync(kAllLanes, own, 0), __shfl_sync(kAllLanes, own, 1)};
  }

  // The running sums of the tiles' weights, in fixed point.
  __device__ void scan(double total, Uint64* __restrict__ sums) const {
    __shared__ Uint64 scratch[kMaxWarps];
    const double inverse = 1 / total;
    const auto weight = [&](int tile, bool is_new) {
      const Uint64 own = fixed_point(scale(tile) * at(kTotalRow, tile), inverse);
      return is_new ? own : 0;
    };
    Uint64 sum = 0;
    for_own([&](int tile, bool is_new) { sum += weight(tile, is_new); });
    sum = block_scan(sum, Sum(), scratch).before;
    for_own([&](int tile, bool is_new) {
      sum += weight(tile, is_new);
      if (is_new) sums[tile] = sum;
    });
  }
};

// Gives each filter its Verdict, and records step i in whichever results are not null.
//
// Launch: `blocks` blocks per filter; the first for the weights, and one for each mean, if wanted.
template <typename Real>
__global__ void __launch_bounds__(1024)
    merge_tiles(const double* __restrict__ partials,  // (members, 3 + 2 D, tiles)
                Verdict* __restrict__ verdicts,       // (members,)
                Uint64* __restrict__ tile_sums,       // (members, 2, tiles)
                const double* __restrict__ constants,
                double* __restrict__ log_likelihood,  // (members,)
                double* __restrict__ increments,      // (members, T)
                Real* __restrict__ means,             // (members, T, D)
                Real* __restrict__ variances,         // (members, T, D)
                Real* __restrict__ sizes,             // (members, T)
                const Real* __restrict__ limits, Index model_step, const StepRange* step_ranges,
                Rules rules, Index n_tiles, Index n_dims, Index blocks, int* flag,
                const Index* origin, Index i) {
  if (origin) i += *origin;
  const Index member = blockIdx.x / blocks, d = blockIdx.x % blocks - 1;
  const Index at = member * rules.step_range.n_steps + i;
  if (i >= StepRange::of(step_ranges, member, rules.step_range).n_steps) {
    if (d < 0 && threadIdx.x == 0) verdicts[member] = Verdict::of(nullptr, member);
    return;
  }
  const Partials tiles(partials + member * (kMomentRows + 2 * n_dims) * n_tiles, n_tiles);

  if (d >= 0) {
    const Index row = kMomentRows + 2 * d;
    const auto first =
        tiles.sum([&](Index tile, double, double w) { return w * tiles.at(row, tile); });
    const double mean = first[1] / first[0];
    const auto second = tiles.sum([&](Index tile, double, double w) {
      return w * (tiles.at(row + 1, tile) + square(tiles.at(row, tile) - mean));
    });
    if (threadIdx.x > 0) return;
    const Real variance = Real(second[1] / second[0]);
    means[at * n_dims + d] = Real(mean), variances[at * n_dims + d] = variance;
    const Real limit = limits[member * model_step * n_dims + d];
    if (!rules.resolves(Real(mean), variance, limit)) raise_flag(flag);
    return;
  }

  const auto sums = tiles.sum([&](Index tile, double scale, double) {
    return square(scale) * tiles.at(kSquaresRow, tile);
  });
  const double total = sums[0], size = square(total) / sums[1];
  const bool resamples = size < rules.resample_below;
  if (resamples && rules.method == kSystematic) tiles.scan(total, tile_sums + 2 * member * n_tiles);
  if (threadIdx.x > 0) return;
  verdicts[member] = {tiles.peak, total, double(resamples)};
  if (!(size >= rules.collapsed_below)) raise_flag(flag);
  if (!log_likelihood) return;
  const double increment = tiles.peak + log(total) + constants[member];
  log_likelihood[member] += increment;
  if (sizes) increments[at] = increment, sizes[at] = Real(size);
}
