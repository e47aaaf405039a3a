// The ancestors of filters that span many blocks, for those whose verdict is to resample.
//
// Systematic resampling is one kernel. The other methods take running sums within the tiles, then
// of the tiles' totals, and search the two for each new particle.
//
// Reference: smc._reference.resampling.

#include "smc/model.cuh"
#include "smc/resampling.cuh"
#include "smc/tiles.cuh"

// The slots of a tile's offspring, from `first` up to `last`; and their start and span, unrounded.
struct Brood {
  int first, last;
  double start, span;
};

// Most tiles' offspring fit in one window of slots. An odd share keeps threads in different banks.
constexpr int kSlots = kOwn + 1, kWindow = kSlots * kThreads;

// merge_tiles has settled which new particles descend from each tile. This shares them out in it.
//
// Launch: a block per tile.
template <typename Real>
__global__ void __launch_bounds__(kThreads)
    comb_tiles(const Verdict* __restrict__ verdicts,
               const double* __restrict__ partials,   // (members, rows, tiles)
               const Uint64* __restrict__ tile_sums,  // (members, 2, tiles)
               int* __restrict__ ancestors,           // (members, P)
               const StepRange* step_ranges, Rules rules, Uint64 key, Index n_tiles, Index n_rows,
               const Index* origin, Index i,
               const Real* __restrict__ log_weights) {  // (members, P)
  __shared__ Uint64 scratch[kThreads / kWarpSize];
  __shared__ int latest[kThreads / kWarpSize], parents[kWindow];
  __shared__ Brood shared_brood;
  const Index member = blockIdx.x / unsigned(n_tiles);
  const int tile = blockIdx.x % unsigned(n_tiles), n_particles = int(rules.n_particles);
  if (!verdicts[member].resamples) return;
  if (origin) i += *origin;
  partials += member * n_rows * n_tiles + tile, tile_sums += 2 * member * n_tiles;
  log_weights += member * n_particles, ancestors += member * n_particles;

  const Real peak = Real(partials[kPeakRow * n_tiles]);
  const Real inverse_total = 1 / max(Real(partials[kTotalRow * n_tiles]), Real(1));
  Uint64 running[kOwn];
#pragma unroll
  for (int u = 0; u < kOwn; ++u) {
    const int p = tile * kTile + threadIdx.x * kOwn + u;
    const Real weight = p < n_particles ? fast_exp(log_weights[p] - peak) : 0;
    running[u] = fixed_point(weight, inverse_total) + (u > 0 ? running[u - 1] : 0);
  }
  if (threadIdx.x == 0) {
    const unsigned step =
        unsigned(StepRange::of(step_ranges, member, rules.step_range).first_step + i);
    const Comb comb(tile_sums[n_tiles - 1], n_particles, {key, rules.first_member + member}, step);
    const Uint64 before = tile > 0 ? tile_sums[tile - 1] : 0, after = tile_sums[tile];
    shared_brood = {comb.offspring(before), comb.offspring(after),
                    double(before) * comb.scale + comb.offset, double(after - before) * comb.scale};
  }
  const Scan<Uint64> sums = block_scan(running[kOwn - 1], Sum(), scratch);
  const Brood brood = shared_brood;
  if (brood.first == brood.last) return;

  // Particle u's offspring take the slots from ends[u] up to ends[u + 1].
  const double slope = brood.span * ordinary_reciprocal(double(sums.total));
  int ends[kOwn + 1];
#pragma unroll
  for (int u = 0; u <= kOwn; ++u) {
    const Uint64 sum = sums.before + (u > 0 ? running[u - 1] : 0);
    const int end = min(int(brood.start + double(sum) * slope), brood.last);
    ends[u] = sum == sums.total ? brood.last : sum == 0 ? brood.first : max(end, brood.first);
  }

  // Each particle marks its first slot in the window.
#pragma unroll 1
  for (int left = brood.first; left < brood.last; left += kWindow) {
#pragma unroll
    for (int at = 0; at < kWindow; at += kThreads) parents[at + threadIdx.x] = 0;
    __syncthreads();
#pragma unroll
    for (int u = 0; u < kOwn; ++u) {
      const int at = max(ends[u] - left, 0);
      if (at < min(ends[u + 1] - left, kWindow)) parents[at] = threadIdx.x * kOwn + u;
    }
    __syncthreads();
    int own[kSlots];
#pragma unroll
    for (int u = 0; u < kSlots; ++u) own[u] = parents[threadIdx.x * kSlots + u];
    spread_marks(own, latest);
#pragma unroll
    for (int u = 0; u < kSlots; ++u) parents[threadIdx.x * kSlots + u] = own[u];
    __syncthreads();
#pragma unroll
    for (int u = 0; u < kSlots; ++u) {
      const int at = u * kThreads + threadIdx.x;
      if (at < brood.last - left) ancestors[left + at] = tile * kTile + parents[at];
    }
  }
}

// Launch: a block per tile.
template <typename Real>
__global__ void __launch_bounds__(kThreads)
    scan_tiles(const Verdict* __restrict__ verdicts,
               const Real* __restrict__ log_weights,  // (members, P)
               Uint64* __restrict__ running,          // (members, 2, P): chances, then copies
               Uint64* __restrict__ tile_totals,      // (members, 2, tiles)
               Rules rules, Index n_tiles) {
  __shared__ Uint64 scratch[2][kThreads / kWarpSize];
  const Index member = blockIdx.x / n_tiles, tile = blockIdx.x % n_tiles;
  const Index n_particles = rules.n_particles, first = tile * kTile + threadIdx.x * kOwn;
  const Verdict verdict = verdicts[member];
  if (!verdict.resamples) return;
  log_weights += member * n_particles, running += 2 * member * n_particles;

  const Lottery lottery = {int(rules.method), int(n_particles)};
  Share shares[kOwn], own = {};
#pragma unroll
  for (int u = 0; u < kOwn; ++u) {
    const bool held = first + u < n_particles;
    const Real weight = held ? fast_exp(log_weights[first + u] - Real(verdict.peak)) : 0;
    const Share share = lottery.share(weight, verdict.total);
    shares[u] = {own.chance += share.chance, own.copies += share.copies};
  }
  const Scan<Uint64> chance = block_scan(own.chance, Sum(), scratch[0]);
  const Scan<Uint64> certain = block_scan(own.copies, Sum(), scratch[1]);
#pragma unroll
  for (int u = 0; u < kOwn; ++u) {
    if (first + u >= n_particles) break;
    running[first + u] = chance.before + shares[u].chance;
    if (rules.method == kResidual)
      running[n_particles + first + u] = certain.before + shares[u].copies;
  }
  if (threadIdx.x > 0) return;
  tile_totals[2 * member * n_tiles + tile] = chance.total;
  tile_totals[(2 * member + 1) * n_tiles + tile] = certain.total;
}

// Replaces the tiles' totals by their running sums.
//
// Launch: two blocks per filter.
__global__ void __launch_bounds__(kThreads)
    scan_totals(const Verdict* __restrict__ verdicts, Uint64* __restrict__ tile_totals,
                Index n_tiles) {
  __shared__ Uint64 scratch[kThreads / kWarpSize];
  if (!verdicts[blockIdx.x / 2].resamples) return;
  tile_totals += blockIdx.x * n_tiles;
  const Index share = ceil_div(n_tiles, Index(kThreads));
  const Index first = threadIdx.x * share, end = min(first + share, n_tiles);
  Uint64 own = 0;
  for (Index tile = first; tile < end; ++tile) own += tile_totals[tile];
  Uint64 sum = block_scan(own, Sum(), scratch).before;
  for (Index tile = first; tile < end; ++tile) tile_totals[tile] = sum += tile_totals[tile];
}

// Launch: a thread per particle, in whole blocks per filter.
__global__ void __launch_bounds__(kThreads)
    search_tiles(const Verdict* __restrict__ verdicts,
                 const Uint64* __restrict__ running,    // (members, 2, P)
                 const Uint64* __restrict__ tile_sums,  // (members, 2, tiles)
                 int* __restrict__ ancestors,           // (members, P)
                 const StepRange* step_ranges, Rules rules, Uint64 key, Index n_tiles,
                 const Index* origin, Index i) {
  if (origin) i += *origin;
  const int n_particles = int(rules.n_particles), blocks = ceil_div(n_particles, kThreads);
  const Index member = blockIdx.x / blocks;
  const int slot = blockIdx.x % blocks * kThreads + threadIdx.x;
  if (slot >= n_particles || !verdicts[member].resamples) return;
  running += 2 * member * n_particles, tile_sums += 2 * member * n_tiles;

  const unsigned step =
      unsigned(StepRange::of(step_ranges, member, rules.step_range).first_step + i);
  const Lottery lottery = {
      int(rules.method), n_particles, {key, rules.first_member + member}, step};
  const Tooth tooth = lottery.tooth(slot, {tile_sums[n_tiles - 1], tile_sums[2 * n_tiles - 1]});
  if (tooth.among_copies) running += n_particles, tile_sums += n_tiles;
  const int tile = first_above(tile_sums, int(n_tiles), tooth.sum), first = tile * kTile;
  const Uint64 within = tooth.sum - (tile > 0 ? tile_sums[tile - 1] : 0);
  ancestors[member * n_particles + slot] =
      first + first_above(running + first, min(n_particles - first, kTile), within);
}
