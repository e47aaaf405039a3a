// Greedy k-means++, then Lloyd's rounds, for many small sets of points.
//
// Launch: a block for each set. Reference: _fitting.kmeans._reference.cluster.

#include "common/block.cuh"
#include "gpustats._fitting.kmeans._reference:ROUNDS"
#include "gpustats._fitting.kmeans._reference:TIE"
#include "gpustats._fitting.kmeans._reference:TRIALS"

// One set. The whole block calls the methods that visit all the points.
struct Points {
  const double *entries, *weights;
  Index count, n_dims;

  __device__ const double* at(Index i) const { return entries + i * n_dims; }

  __device__ double distance(Index i, const double* centre) const {
    double total = 0;
    for (Index j = 0; j < n_dims; ++j) total += square(at(i)[j] - centre[j]);
    return total > kTie ? total : 0;
  }

  // The sum of `term(i)` over the points.
  template <typename Term>
  __device__ double sum(Term term) const {
    double total = 0;
    for (Index i = threadIdx.x; i < count; i += blockDim.x) total += term(i);
    return block_reduce(total, Sum());
  }

  // A point in proportion to its weight, times its distance if `nearest` is not null.
  __device__ Index draw(const double* nearest, double uniform) const {
    __shared__ double scratch[kMaxWarps];
    const Index each = ceil_div(count, Index(blockDim.x));
    const Index first = min(threadIdx.x * each, count), end = min(first + each, count);
    const auto rate = [&](Index i) { return weights[i] * (nearest ? nearest[i] : 1); };
    double own = 0;
    for (Index i = first; i < end; ++i) own += rate(i);
    Scan<double> scan = block_scan(own, Sum(), scratch);
    Index below = 0;
    for (Index i = first; i < end; ++i) below += (scan.before += rate(i)) < uniform * scan.total;
    return min(block_reduce(below, Sum()), count - 1);
  }
};

__device__ inline void seed(const Points& points, const double* uniforms, Index n_clusters,
                            double* centres, double* nearest) {
  const double margin = kTie * points.sum([&](Index i) { return points.weights[i]; });
  for (Index k = 0; k < n_clusters; ++k) {
    const auto left_by = [&](Index i, Index candidate) {
      const double own = points.distance(i, points.at(candidate));
      return k ? min(own, nearest[i]) : own;
    };
    Index best = 0;
    double least = infinity<double>();
    for (int trial = 0; trial < (k ? kTrials : 1); ++trial) {
      const Index candidate = points.draw(k ? nearest : nullptr, uniforms[k * kTrials + trial]);
      const double potential =
          points.sum([&](Index i) { return points.weights[i] * left_by(i, candidate); });
      if (potential < least - margin) best = candidate;
      least = min(least, potential);
    }
    for (Index i = threadIdx.x; i < points.count; i += blockDim.x) nearest[i] = left_by(i, best);
    for (Index j = threadIdx.x; j < points.n_dims; j += blockDim.x) {
      centres[k * points.n_dims + j] = points.at(best)[j];
    }
    __syncthreads();
  }
}

__global__ void cluster(const double* __restrict__ entries,   // (sets, N, D)
                        const double* __restrict__ weights,   // (sets, N)
                        const double* __restrict__ uniforms,  // (sets, K, kTrials)
                        double* centres,                      // (sets, K, D)
                        Index* labels,                        // (sets, N)
                        double* nearest,                      // (sets, N), scratch
                        Index n_points, Index n_dims, Index n_clusters) {
  const Index set = blockIdx.x, first = set * n_points;
  const Points points = {entries + first * n_dims, weights + first, n_points, n_dims};
  centres += set * n_clusters * n_dims, labels += first;
  seed(points, uniforms + set * n_clusters * kTrials, n_clusters, centres, nearest + first);

  for (int round = 0; round < kRounds; ++round) {
    const double n_changed = points.sum([&](Index i) {
      Index label = 0;
      double least = infinity<double>();
      for (Index k = 0; k < n_clusters; ++k) {
        const double own = points.distance(i, centres + k * n_dims);
        if (own < least - kTie) label = k;
        least = min(least, own);
      }
      const bool changed = round == 0 || labels[i] != label;
      labels[i] = label;
      return changed;
    });
    if (n_changed == 0) return;
    for (Index at = warp_index(); at < n_clusters * n_dims; at += warp_count()) {
      double weight = 0, total = 0;
      for (Index i = lane_index(); i < n_points; i += kWarpSize) {
        if (labels[i] != at / n_dims) continue;
        weight += points.weights[i], total += points.weights[i] * points.at(i)[at % n_dims];
      }
      weight = warp_reduce(weight, Sum()), total = warp_reduce(total, Sum());
      if (lane_index() == 0 && weight > 0) centres[at] = total / weight;
    }
    __syncthreads();
  }
}
