// The total weight, effective sample size, mean and variance of filters that span many blocks.
//
// Reference: smc._reference.advance.

#include "smc/tiles.cuh"

// The rows of a filter's (3 + 2 D, tiles) partials. Sums are of weights over the tile's largest.
constexpr int kPeakRow = 0, kTotalRow = 1, kSquaresRow = 2;
constexpr int kMomentRows =
    3;  // then for each dimension: the mean, and the sum of squares about it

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
    total += 0 * mean;  // A state that has overflowed fails the filter, even if its weight is zero.
    if (threadIdx.x > 0) continue;
    partials[(kMomentRows + 2 * d) * n_tiles] = mean;
    partials[(kMomentRows + 2 * d + 1) * n_tiles] = spread;
  }
  if (threadIdx.x > 0) return;
  partials[kPeakRow * n_tiles] = peak;
  partials[kTotalRow * n_tiles] = total;
  partials[kSquaresRow * n_tiles] = squares;
}

// Gives each filter its Verdict and, unless the results are null, records step i.
//
// Launch: a block per filter.
template <typename Real>
__global__ void __launch_bounds__(1024)
    merge_tiles(double* partials,                     // (members, 3 + 2 D, tiles); overwritten
                double* __restrict__ verdicts,        // (members, 3)
                double* __restrict__ log_likelihood,  // (members,)
                Real* __restrict__ means,             // (members, T, D)
                Real* __restrict__ variances,         // (members, T, D)
                Real* __restrict__ ess,               // (members, T)
                Index n_tiles, Index n_dims, Index n_steps, Index i, double resample_below,
                double collapsed_below, int* flag) {
  const Index member = blockIdx.x, at = member * n_steps + i;
  partials += member * (kMomentRows + 2 * n_dims) * n_tiles;
  const auto row = [&](Index index) { return partials + index * n_tiles; };
  const auto sum_over_tiles = [&](auto term) {
    double total = 0;
    for (Index tile = threadIdx.x; tile < n_tiles; tile += blockDim.x) total += term(tile);
    return block_reduce(total, Sum());
  };

  double peak = -infinity<double>();
  for (Index tile = threadIdx.x; tile < n_tiles; tile += blockDim.x) {
    peak = max(peak, row(kPeakRow)[tile]);
  }
  peak = block_reduce(peak, Max());
  double *scales = row(kPeakRow), *totals = row(kTotalRow);
  const double total = sum_over_tiles([&](Index tile) {
    scales[tile] = exp(scales[tile] - peak);
    return totals[tile] *= scales[tile];
  });
  const double squares =
      sum_over_tiles([&](Index tile) { return square(scales[tile]) * row(kSquaresRow)[tile]; });
  const double size = square(total) / squares;

  for (Index d = 0; d < n_dims; ++d) {
    const double *centres = row(kMomentRows + 2 * d), *spreads = centres + n_tiles;
    const double mean =
        sum_over_tiles([&](Index tile) { return totals[tile] * centres[tile]; }) / total;
    const double spread = sum_over_tiles([&](Index tile) {
      return scales[tile] * spreads[tile] + totals[tile] * square(centres[tile] - mean);
    });
    if (threadIdx.x > 0) continue;
    means[at * n_dims + d] = Real(mean);
    variances[at * n_dims + d] = Real(spread / total);
  }

  if (threadIdx.x > 0) return;
  reinterpret_cast<Verdict*>(verdicts)[member] = {peak, total, double(size < resample_below)};
  if (!(size >= collapsed_below)) raise_flag(flag);
  if (!ess) return;
  ess[at] = Real(size);
  log_likelihood[member] += peak + log(total);
}
