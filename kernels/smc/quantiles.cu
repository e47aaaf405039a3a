// The smallest value at which the running weight of the sorted particles reaches each level.
//
// Nothing is sorted. The answer's bits are found from the top, each by one sum in fixed point.
// A cloud of several tiles adds its sums into `tallies`, and needs a launch for each pass.
//
// Launch: a block of one warp per cloud, dimension and tile. Reference: smc._reference.quantiles.

#include "common/keys.cuh"
#include "smc/resampling.cuh"
#include "smc/tiles.cuh"

constexpr int kPerLane = kTile / kWarpSize;  // One warp holds a tile, so a pass needs no barrier.

template <typename Real>
__global__ void __launch_bounds__(kWarpSize)
    bisect_quantiles(const Real* __restrict__ particles,     // (clouds, P, D)
                     const Real* __restrict__ log_weights,   // (clouds, P), normalised
                     const double* __restrict__ increments,  // (clouds,): finite if it is usable
                     const double* __restrict__ levels,      // (Q,)
                     Real* __restrict__ quantiles,           // (clouds, Q, D)
                     Uint64* tallies,                        // (clouds, D, Q, kBits + 1) or null
                     Index n_particles, Index n_dims, Index n_levels, Index n_tiles,
                     Index passes_done) {
  using Key = typename Keys<Real>::Key;
  constexpr int kBits = Keys<Real>::kBits;
  const Index column = blockIdx.x / n_tiles, tile = blockIdx.x % n_tiles;
  const Index cloud = column / n_dims, d = column % n_dims;
  const bool usable = isfinite(increments[cloud]);

  Key keys[kPerLane];
  Uint64 weights[kPerLane];
#pragma unroll
  for (int u = 0; u < kPerLane; ++u) {
    const Index p = tile * kTile + u * kWarpSize + threadIdx.x, at = cloud * n_particles + p;
    const bool held = usable && p < n_particles;
    keys[u] = held ? Keys<Real>::of(particles[at * n_dims + d]) : 0;
    weights[u] = held ? fixed_point(exp(log_weights[at]), Real(1)) : 0;
  }

  for (Index q = 0; q < n_levels; ++q) {
    Uint64* tally = tallies ? tallies + (column * n_levels + q) * (kBits + 1) : nullptr;
    Uint64 target = 0;
    Key found = 0;
    int pass = 0;
    for (; pass <= kBits; ++pass) {
      const Key trial = pass == 0 ? ~Key(0) : found | Key(1) << (kBits - pass);
      Uint64 below = 0;
      if (pass < passes_done) {
        below = tally[pass];
      } else {
#pragma unroll
        for (int u = 0; u < kPerLane; ++u) below += keys[u] < trial ? weights[u] : 0;
        below = warp_reduce(below, Sum());
        if (tally && threadIdx.x == 0) atomicAdd(tally + pass, below);
        if (tally) break;
      }
      // The allowance settles ties, such as the median of equal weights, whatever the rounding.
      if (pass == 0) target = max(Uint64(levels[q] * (1 - 0x1p-44) * double(below)), Uint64(1));
      if (pass > 0 && below < target) found = trial;
    }
    if (pass <= kBits || tile > 0 || threadIdx.x > 0) continue;
    quantiles[(cloud * n_levels + q) * n_dims + d] =
        usable ? Keys<Real>::number(found) : not_a_number<Real>();
  }
}
