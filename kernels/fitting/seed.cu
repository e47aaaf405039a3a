// Greedy k-means++. Each round holds several races, which a point wins in proportion to its weight
// times its squared distance from the centres, and keeps the winner that leaves the least
// potential: the weighted sum of those distances. If `blind`, distance only rules out repeats.
//
// A round has two phases. Launch: `splits` blocks a run and one phase at a time, or one block a
// run and all 2 K + 1 phases at once. Reference: _fitting.kmeans._reference.seed.

#include "common/block.cuh"
#include "common/philox.cuh"
#include "gpustats._fitting.kmeans._reference:MOST_TRIALS"
#include "gpustats._fitting.kmeans._reference:TIE"

using Finalist = Candidate<double, Index>;

// What the phases of one block leave for the next phase.
struct Notes {
  Finalist finalists[kMostTrials];
  double potentials[kMostTrials];
  Index candidates[kMostTrials];
};

template <typename Stored>
struct Seeding {
  const Stored* points;
  const double* weights;
  double* distances;
  Notes* notes;  // (splits,)
  int n_points, n_dims, split, splits, n_trials;
  int lanes;  // that share a point, a power of two

  // Calls `visit(i, squared distances)` in one thread for each of this block's points, with its
  // distances from the first `count` of the points `from`. The whole block calls this.
  template <int N, typename Visit>
  __device__ void measure(const Index* from, int count, Visit visit) const {
    const int lane = threadIdx.x % lanes, at_once = blockDim.x / lanes;
    const Stored* others[N];
#pragma unroll
    for (int t = 0; t < N; ++t) others[t] = points + (t < count ? from[t] : 0) * n_dims;
    for (int first = split * at_once; first < n_points; first += splits * at_once) {
      const int i = first + threadIdx.x / lanes;
      const Stored* own = points + Index(min(i, n_points - 1)) * n_dims;
      Stored sums[N] = {};
#pragma unroll 4
      for (int j = lane; j < n_dims; j += lanes) {
#pragma unroll
        for (int t = 0; t < N; ++t) sums[t] += square(own[j] - others[t][j]);
      }
      for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
        for (int t = 0; t < N; ++t) sums[t] += __shfl_xor_sync(kAllLanes, sums[t], distance);
      }
      if (lane == 0 && i < n_points) visit(i, sums);
    }
  }

  // The best of the last round's candidates, and its potential. A warp calls this.
  __device__ Finalist choose(bool only_the_first) const {
    const int trial = lane_index() % kMostTrials;
    double potential = 0;
    for (int s = lane_index() / kMostTrials; s < splits; s += kWarpSize / kMostTrials) {
      potential += notes[s].potentials[trial];
    }
    potential = warp_strided_sum<kMostTrials>(potential);
    if (trial >= (only_the_first ? 1 : n_trials)) potential = infinity<double>();
    const bool ties = !(potential > kTie * warp_reduce<kMostTrials>(potential, Min()));
    const int best = warp_reduce<kMostTrials>(ties ? trial : kMostTrials - 1, Min());
    return {__shfl_sync(kAllLanes, potential, best), notes[split].candidates[best]};
  }

  // Brings the distances up to date with the `newest` centre, and names this block's finalists.
  __device__ void race(Index newest, const Draws& draws, int round, bool blind) const {
    __shared__ Finalist by_warp[kMaxWarps][kMostTrials];
    measure<1>(&newest, 1, [&](int i, const Stored* distance) {
      distances[i] = round ? min(distances[i], double(*distance)) : infinity<double>();
    });
    __syncthreads();
    Finalist best[kMostTrials];
#pragma unroll
    for (int t = 0; t < kMostTrials; ++t) best[t] = {-1, 0};
    // The same points as `measure` gave this block, now a thread each.
    const int at_once = blockDim.x / lanes;
    for (int i = (split + threadIdx.x / at_once * splits) * at_once + threadIdx.x % at_once;
         i < n_points; i += splits * blockDim.x) {
      const double nearest = distances[i];
      if (!(weights[i] > 0)) continue;
      const double rate = weights[i] * (blind || !round ? nearest > 0 : nearest);
#pragma unroll
      for (int half = 0; half < kMostTrials / 4 && 4 * half < n_trials; ++half) {
        const Words words = draws.words(i, 2 * round + half, Site::kSeeding);
#pragma unroll
        for (int t = 0; t < 4; ++t) {
          Finalist& own = best[4 * half + t];
          // An exponential draw is at least 1 - u, which rules most points out without a logarithm.
          if (rate <= own.score * (1 - uniform<double>(words[t]))) continue;
          const double score = score_of(rate, words[t]);
          if (score > own.score) own = {score, i};
        }
      }
    }
#pragma unroll
    for (int t = 0; t < kMostTrials; ++t) {
      const Finalist in_warp = group_best<kWarpSize>(best[t]);
      if (lane_index() == 0) by_warp[warp_index()][t] = in_warp;
    }
    __syncthreads();
    for (int t = warp_index(); t < kMostTrials; t += warp_count()) {
      const Finalist own = group_best<kWarpSize>(by_warp[min(lane_index(), warp_count() - 1)][t]);
      if (lane_index() == 0) notes[split].finalists[t] = own;
    }
  }

  // Names the round's candidates, and finds this block's share of each one's potential if `wanted`.
  __device__ void try_candidates(bool wanted) const {
    __shared__ Index candidates[kMostTrials];
    __shared__ double by_warp[kMaxWarps][kMostTrials];
    for (int t = warp_index(); t < kMostTrials; t += warp_count()) {
      Finalist best = {-2, 0};
      for (int s = lane_index(); s < splits; s += kWarpSize) {
        const Finalist other = notes[s].finalists[t];
        if (other.score > best.score || (other.score == best.score && other.index < best.index))
          best = other;
      }
      best = group_best<kWarpSize>(best);
      if (lane_index() == 0) notes[split].candidates[t] = candidates[t] = best.index;
    }
    __syncthreads();
    double potentials[kMostTrials] = {};
    if (wanted)
      measure<kMostTrials>(candidates, n_trials, [&](int i, const Stored* distance) {
#pragma unroll
        for (int t = 0; t < kMostTrials; ++t)
          potentials[t] += weights[i] * min(distances[i], double(distance[t]));
      });
    const double total = block_transposed_sum(potentials, by_warp);
    if (threadIdx.x < kMostTrials) notes[split].potentials[threadIdx.x] = total;
  }

  __device__ __noinline__ static double score_of(double rate, unsigned word) {
    return rate / exponential<double>(word);
  }
};

template <typename Stored>
__global__ void __launch_bounds__(512)
    seed(const Stored* __restrict__ points,     // (sets, size, D)
         const double* __restrict__ weights,    // (sets, size)
         const Index* __restrict__ identities,  // (runs,)
         double* distances,                     // (runs, size)
         Notes* notes,                          // (runs, splits)
         double* centres,                       // (runs, K, D)
         double* potentials,                    // (runs,)
         Index size, Index n_dims, Index n_clusters, Index tries, Index n_trials, Index blind,
         Index splits, Index lanes, Index first_phase, Index last_phase, Uint64 key) {
  const Index run = blockIdx.x / splits, first = run / tries * size;
  const Seeding<Stored> seeding = {points + first * n_dims,
                                   weights + first,
                                   distances + run * size,
                                   notes + run * splits,
                                   int(size),
                                   int(n_dims),
                                   int(blockIdx.x % splits),
                                   int(splits),
                                   int(n_trials),
                                   int(lanes)};
#pragma unroll 1
  for (int phase = first_phase; phase <= last_phase; ++phase) {
    __syncthreads();
    const int round = phase / 2;
    if (phase % 2) {
      seeding.try_candidates(n_trials > 1 || round + 1 == n_clusters);
      continue;
    }
    Index newest = 0;
    if (round > 0) {
      const Finalist chosen = seeding.choose(round == 1);
      newest = chosen.index;
      for (Index j = threadIdx.x; j < n_dims && seeding.split == 0; j += blockDim.x) {
        centres[(run * n_clusters + round - 1) * n_dims + j] = seeding.points[newest * n_dims + j];
      }
      if (seeding.split == 0 && threadIdx.x == 0) potentials[run] = chosen.score;
    }
    if (round < n_clusters) seeding.race(newest, {key, identities[run]}, round, blind);
  }
}
