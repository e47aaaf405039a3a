// Systematic resampling of filters that span many blocks: running sums within the tiles, running
// sums of the tiles' totals, and a search in the two for each offspring.
//
// Reference: smc._reference._systematic.

#include "smc/systematic.cuh"
#include "smc/tiles.cuh"

// Also leaves the log weights as they will be: equal if the filter resamples, else normalised.
//
// Launch: a block per tile.
template <typename Real>
__global__ void __launch_bounds__(kThreads)
    scan_tiles(const double* __restrict__ verdicts,  // (members, 3)
               Real* __restrict__ log_weights,       // (members, P)
               Uint64* __restrict__ running,         // (members, P)
               Uint64* __restrict__ tile_totals,     // (members, tiles)
               Index n_particles, Index n_tiles) {
  __shared__ Uint64 scratch[kOwn][kThreads / kWarpSize];
  const Index member = blockIdx.x / n_tiles, tile = blockIdx.x % n_tiles;
  const Index first = member * n_particles + tile * kTile;
  const int size = int(min(n_particles - tile * kTile, Index(kTile)));
  const Verdict verdict = Verdict::of(verdicts, member);
  const Real log_total = verdict.total == 0 ? 0 : log(Real(verdict.total));
  const Real equal = -log(Real(n_particles)), inverse_total = Real(1 / verdict.total);

  Real shifted[kOwn];
#pragma unroll
  for (int u = 0; u < kOwn; ++u) {
    const int p = u * kThreads + threadIdx.x;
    shifted[u] = p < size ? log_weights[first + p] - Real(verdict.peak) : -infinity<Real>();
    if (p < size) log_weights[first + p] = verdict.resamples ? equal : shifted[u] - log_total;
  }
  if (!verdict.resamples) return;

  Uint64 carried = 0;
#pragma unroll
  for (int u = 0; u < kOwn; ++u) {
    if (u * kThreads >= size) break;
    const int p = u * kThreads + threadIdx.x;
    const Uint64 weight = fixed_point(fast_exp(shifted[u]), inverse_total);
    const Scan<Uint64> scan = block_scan(weight, Sum(), scratch[u]);
    if (p < size) running[first + p] = carried + scan.before + weight;
    carried += scan.total;
  }
  if (threadIdx.x == 0) tile_totals[blockIdx.x] = carried;
}

// Replaces the tiles' totals by their running sums.
//
// Launch: a block per filter.
__global__ void __launch_bounds__(kThreads)
    scan_totals(const double* __restrict__ verdicts, Uint64* __restrict__ tile_totals,
                Index n_tiles) {
  __shared__ Uint64 scratch[kThreads / kWarpSize];
  if (!Verdict::of(verdicts, blockIdx.x).resamples) return;
  tile_totals += blockIdx.x * n_tiles;
  const Index share = ceil_div(n_tiles, Index(kThreads));
  const Index first = threadIdx.x * share, end = min(first + share, n_tiles);
  Uint64 own = 0;
  for (Index tile = first; tile < end; ++tile) own += tile_totals[tile];
  Uint64 sum = block_scan(own, Sum(), scratch).before;
  for (Index tile = first; tile < end; ++tile) tile_totals[tile] = sum += tile_totals[tile];
}

// The first of `count` running sums, on top of `base`, whose offspring reach past `slot`.
__device__ inline int search(const Comb& comb, Uint64 base, const Uint64* sums, int count,
                             int slot) {
  int low = 0, high = count - 1;
  while (low < high) {
    const int middle = (low + high) / 2;
    if (comb.offspring(base + sums[middle]) > slot) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

// In a filter that does not resample, each particle is its own ancestor.
//
// Launch: a thread per particle, in whole blocks per filter.
template <typename Real>
__global__ void __launch_bounds__(kThreads)
    choose_ancestors(const double* __restrict__ verdicts,   // (members, 3)
                     const Uint64* __restrict__ running,    // (members, P)
                     const Uint64* __restrict__ tile_sums,  // (members, tiles)
                     Index* __restrict__ ancestors,         // (members, P) or null
                     const Real* __restrict__ parents,      // (members, P, D)
                     Real* __restrict__ offspring,          // (members, P, D)
                     Index n_particles, Index n_tiles, Index n_dims, Index first_member, Index t,
                     Uint64 key) {
  __shared__ int chosen[kThreads];
  const unsigned blocks_per_member = ceil_div(unsigned(n_particles), unsigned(kThreads));
  const Index member = blockIdx.x / blocks_per_member, start = member * n_particles;
  const int first = blockIdx.x % blocks_per_member * kThreads, slot = first + threadIdx.x;

  int ancestor = slot;
  if (slot < n_particles && Verdict::of(verdicts, member).resamples) {
    tile_sums += member * n_tiles;
    const Comb comb(tile_sums[n_tiles - 1], int(n_particles), {key, first_member + member},
                    unsigned(t));
    const int tile = search(comb, 0, tile_sums, int(n_tiles), slot);
    const int size = min(int(n_particles) - tile * kTile, kTile);
    const Uint64 base = tile > 0 ? tile_sums[tile - 1] : 0;
    ancestor = tile * kTile + search(comb, base, running + start + tile * kTile, size, slot);
  }
  if (ancestors && slot < n_particles) ancestors[start + slot] = ancestor;

  // The block copies its states together, so that the accesses coalesce.
  chosen[threadIdx.x] = ancestor;
  __syncthreads();
  const unsigned width = unsigned(n_dims), count = min(int(n_particles) - first, kThreads) * width;
  for (unsigned at = threadIdx.x; at < count; at += kThreads) {
    offspring[(start + first) * width + at] =
        parents[(start + chosen[at / width]) * width + at % width];
  }
}
