// A row with any number of missing entries under one full covariance, worked out by a warp. The
// method and its words are those of gap_factor.cuh, where a lane does the same for few columns.
//
// The kernels that use this have one warp to a block. A row with many gaps needs a large workspace,
// so the blocks take turns at the `n_tasks` of the plan. The whole warp calls every method.

#pragma once

#include "mixture/gap_factor.cuh"
#include "mixture/window.cuh"

template <typename Stored>
class GappedRow {
 public:
  int count = 0;  // of the gaps
  int* columns;
  double* spare;  // a number for each gap, which is the caller's

  // `workspaces` has room for `most_missing` gaps for each block.
  __device__ GappedRow(const Stored* x, int n_dims, double* workspaces, Index most_missing)
      : x(x), n_dims(n_dims) {
    __shared__ double on_chip[room(kFew)];
    for_gaps([](int, int) {});
    lower = count <= kFew ? on_chip : workspaces + blockIdx.x * room(most_missing);
    scales = &pull(count), scratch = scales + count, spare = scratch + count;
    columns = reinterpret_cast<int*>(spare + count);
    __syncwarp();
    for_gaps([&](int a, int column) { columns[a] = column; });
    __syncwarp();
  }

  // From the mean, with zero in the gaps.
  __device__ double difference(const double* mean, int j) const {
    return isnan(x[j]) ? 0 : x[j] - mean[j];
  }

  // `precisions` is (members, K, D, D).
  __device__ void factor(const Window<double>& window, Index k, const double* precisions) {
    const Mixture& mixture = window.mixture;
    precisions += (window.position * mixture.n_components + k) * n_dims * n_dims;
    __syncwarp();
    if (!factor_precision(precisions, mixture.mean(k))) {
      factor_by_rotations(mixture.whitener(k), mixture.mean(k));
    }
  }

  // What to add to the log density at the completed row, for that of the observed entries.
  __device__ double log_correction() const {
    double total = 0;
    across(0, count, [&](int a) { total += log(scales[a]) + 0.5 * kLog2Pi; });
    return warp_reduce(total, Sum());
  }

  // visit(gap, its expected difference from the mean), on lane 0.
  template <typename Visit>
  __device__ void fill(Visit visit) {
    for (int a = count - 1; a >= 0; --a) {
      const double shift = pull(a) * scales[a];
      across(0, a, [&](int b) { pull(b) -= at(a, b) * shift; });
      if (lane_index() == 0) visit(a, -shift);
      __syncwarp();
    }
  }

  // visit(column, one that is no later, their covariance given the observed entries).
  template <typename Visit>
  __device__ void for_covariances(Visit visit) {
    for (int a = 0; a < count; ++a) {  // L becomes its inverse.
      across(0, a, [&](int b) {
        double total = 0;
        for (int c = b; c < a; ++c) total -= at(a, c) * at(c, b);
        scratch[b] = total;
      });
      __syncwarp();
      across(0, a + 1, [&](int b) { at(a, b) = scales[a] * (b < a ? scratch[b] : 1); });
      __syncwarp();
    }
    for_pairs([&](int a, int b) {
      double total = 0;
      for (int c = a; c < count; ++c) total += at(c, a) * at(c, b);
      visit(columns[a], columns[b], total);
    });
  }

  template <typename Visit>
  __device__ static void across(int first, int end, Visit visit) {
#pragma unroll 1
    for (int i = first + lane_index(); i < end; i += kWarpSize) visit(i);
  }

 private:
  static constexpr int kFew = 24;
  const Stored* const x;
  const int n_dims;
  double* lower;   // L below its diagonal, and the pull as one more row
  double* scales;  // the inverses of L's diagonal
  double* scratch;

  __device__ static constexpr Index room(Index n) { return n * (n + 11) / 2; }
  __device__ double& at(int a, int b) const { return lower[triangle_index(a, b)]; }
  __device__ double& pull(int a) const { return at(count, a); }

  // Counts them as it goes.
  template <typename Visit>
  __device__ void for_gaps(Visit visit) {
    count = 0;
    for (int j = lane_index(); j - lane_index() < n_dims; j += kWarpSize) {
      const bool is_missing = j < n_dims && isnan(x[j]);
      const unsigned missing = __ballot_sync(kAllLanes, is_missing);
      if (is_missing) visit(count + __popcll(missing & ((1u << lane_index()) - 1)), j);
      count += __popcll(missing);
    }
  }

  // Each lane takes every 32nd place in the triangle.
  template <typename Visit>
  __device__ void for_pairs(Visit visit) const {
    for (int a = 0, b = lane_index();; b += kWarpSize) {
      while (b > a && a < count) b -= ++a;
      if (a >= count) break;
      visit(a, b);
    }
    __syncwarp();
  }

  // Returns whether it kept its digits.
  __device__ bool factor_precision(const double* __restrict__ precision, const double* mean) {
    constexpr int kLanes = 8;  // for each entry of (P d)_m
    for (int top = 0; top < count; top += kWarpSize / kLanes) {
      const int a = top + lane_index() / kLanes;
      const double* own = precision + Index(columns[min(a, count - 1)]) * n_dims;
      double total = 0;
#pragma unroll 4
      for (int j = lane_index() % kLanes; j < n_dims; j += kLanes)
        total += own[j] * difference(mean, j);
      total = warp_reduce<kLanes>(total, Sum());
      if (lane_index() % kLanes == 0 && a < count) pull(a) = total;
    }
    for_pairs([&](int a, int b) { at(a, b) = precision[Index(columns[a]) * n_dims + columns[b]]; });
    bool is_sound = true;
    for (int b = 0; b < count; ++b) {
      double pivot = at(b, b);
      for (int c = 0; c < b; ++c) pivot -= square(at(b, c));
      is_sound &= pivot > kLeastPivot * at(b, b);
      const double scale = rsqrt(pivot);
      if (lane_index() == 0) scales[b] = scale;
      across(b + 1, count + 1, [&](int a) {
        double entry = at(a, b);
        for (int c = 0; c < b; ++c) entry -= at(a, c) * at(b, c);
        at(a, b) = entry * scale;
      });
      __syncwarp();
    }
    return is_sound;
  }

  // The whitener's rows arrive one by one in `scratch`, and are rotated into L.
  __device__ void factor_by_rotations(const double* whitener, const double* mean) {
    across(0, count, [&](int a) { pull(a) = 0; });
    for_pairs([&](int a, int b) { at(a, b) = 0; });
    for (int i = 0; i < n_dims; ++i, whitener += n_dims) {
      double y = 0;
      across(0, i + 1, [&](int j) { y += whitener[j] * difference(mean, j); });
      y = warp_reduce(y, Sum());
      across(0, count, [&](int a) { scratch[a] = whitener[columns[a]]; });
      __syncwarp();
      for (int a = 0; a < count; ++a) {
        const double arriving = scratch[a], length = hypot(at(a, a), arriving);
        double pulled = pull(a);
        const Rotation rotate = {at(a, a) / length, arriving / length};
        __syncwarp();
        if (arriving == 0) continue;
        across(a, count, [&](int b) { rotate(at(b, a), scratch[b]); });
        rotate(pulled, y);
        if (lane_index() == 0) pull(a) = pulled;
        __syncwarp();
      }
    }
    across(0, count, [&](int a) { scales[a] = 1 / at(a, a); });
    __syncwarp();
  }
};
