// Log joint densities under diagonal covariances, on float64 tensor cores. Where the terms of a
// distance cancel, it is worked out again by subtracting first. See expansion.cuh and window.cuh.
//
// Launch: 128 threads for one or two `Tiles` of 16 components. Each warp works alone, on runs of 32
// rows.

#include "mixture/expansion.cuh"

constexpr int kThreads = 128;
// Up to this reach, rounding is well below the tolerance of a log density.
template <typename Real>
constexpr double kSafeReach = sizeof(Real) == 8 ? 1e4 : 1e8;

// One run of rows under a block's components. The whole warp calls these.
template <typename Stored, typename Real, int Tiles>
struct Run {
  const Window<Real>& window;
  const Stored* x;  // the run's first row
  const int first, last = min(window.n_rows - first, kWarpSize) - 1;
  const int n_dims = window.mixture.n_dims;
  double distances[Tiles][4][4] = {};

  // A lane's entry `at` is of this component and this row of the run.
  __device__ int component(int at, int lane) const {
    return (window.group * Tiles + at / 16) * 16 + at / 2 % 2 * 8 + lane / 4;
  }
  __device__ static int row(int at, int lane) { return at / 4 % 4 * 8 + lane % 4 * 2 + at % 2; }
  __device__ double& distance(int at) { return distances[at / 16][at / 4 % 4][at % 4]; }

  // Leaves out the reaches. Returns a bit for each row that has NaN.
  __device__ unsigned expand(const Coefficients* __restrict__ coefficients) {
    const int steps = ceil_div(n_dims, kStepColumns);
    Coefficients a[Tiles];
    Stored values[4];
    double centre, scale;
    bool lacks[4] = {};
    const auto fetch = [&](int step) {
      const int j = min(step * kStepColumns + lane_column(), n_dims - 1);
      centre = window.mixture.centre()[j], scale = window.mixture.scale()[j];
#pragma unroll
      for (int n = 0; n < 4; ++n) values[n] = x[min(8 * n + lane_row(), last) * n_dims + j];
    };
    fetch(0);
#pragma unroll
    for (int m = 0; m < Tiles; ++m) a[m] = coefficients[m * steps * kWarpSize];
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      double features[4][2];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        features[n][0] = (values[n] - centre) * scale, features[n][1] = square(features[n][0]);
        lacks[n] |= isnan(values[n]);
      }
      const int next = min(step + 1, steps - 1);
      fetch(next);
#pragma unroll
      for (int m = 0; m < Tiles; ++m) {
#pragma unroll
        for (int n = 0; n < 4; ++n) mma(distances[m][n], a[m].values, features[n]);
        a[m] = coefficients[(m * steps + next) * kWarpSize];
      }
    }
    unsigned rows = 0;
#pragma unroll
    for (int n = 0; n < 4; ++n) rows |= unsigned(lacks[n]) << 8 * n + lane_row();
    return warp_reduce(rows, [](unsigned own, unsigned other) { return own | other; });
  }

  // Adds the reaches. Returns a bit for each of the lane's entries that cannot be trusted.
  __device__ unsigned complete(const double* __restrict__ reaches, unsigned gapped) {
    unsigned doubts = 0;
#pragma unroll
    for (int at = 0; at < 16 * Tiles; ++at) {
      const int k = component(at, lane_index()), own = row(at, lane_index());
      const double reach = reaches[k], found = distance(at) += reach;
      const bool is_sound = found < infinity<double>() && reach <= max(kSafeReach<Real>, 4 * found);
      const bool matters = k < window.mixture.n_components && own <= last && !(gapped >> own & 1);
      doubts |= unsigned(matters && !is_sound) << at;
      if (k < window.mixture.n_components) store(k, own, found);
    }
    return doubts;
  }

  // The lanes share the columns of one doubtful entry after another.
  __device__ void mend_each(unsigned doubts) const {
    __syncwarp();
    while (const unsigned lanes = __ballot_sync(kAllLanes, doubts != 0)) {
      const int lane = __ffs(lanes) - 1, at = __shfl_sync(kAllLanes, __ffs(doubts) - 1, lane);
      const int k = component(at, lane), own = row(at, lane);
      double total = 0;
#pragma unroll 4
      for (int j = lane_index(); j < n_dims; j += kWarpSize) total += term(k, own, j);
      total = warp_reduce(total, Sum());
      if (lane_index() == lane) store(k, own, total), doubts &= doubts - 1;
    }
  }

  // Each lane takes a row, under one component after another.
  __device__ void mend_all() const {
    constexpr int kAtOnce = 8;
    const int top = window.group * Tiles * 16, own = min(lane_index(), last);
    const int end = min(top + 16 * Tiles, int(window.mixture.n_components));
    __syncwarp();
#pragma unroll 1
    for (int k = top; k < end; k += kAtOnce) {
      double totals[kAtOnce] = {};
#pragma unroll 2
      for (int j = 0; j < n_dims; ++j) {
#pragma unroll
        for (int c = 0; c < kAtOnce; ++c) totals[c] += term(min(k + c, end - 1), own, j);
      }
#pragma unroll
      for (int c = 0; c < kAtOnce; ++c) {
        if (k + c < end) store(k + c, lane_index(), totals[c]);
      }
    }
  }

 private:
  __device__ double term(int k, int own, int j) const {
    return square((x[own * n_dims + j] - window.mixture.mean(k)[j]) *
                  window.mixture.whitener(k)[j]);
  }

  __device__ void store(int k, int own, double found) const {
    window.log_joints(k)[first + own] = Real(log_joint(window.mixture.offset(k), found));
  }
};

template <typename Stored, typename Real, int Tiles>
__global__ void __launch_bounds__(kThreads, 3)
    weigh_expansion(const Stored* __restrict__ x, const Member* members, double* parameters,
                    Real* tables, WindowPlan plan,
                    const Coefficients* __restrict__ coefficients,  // from tabulate_expansion
                    const double* __restrict__ reaches) {
  const Window<Real> window(members, parameters, tables, plan);
  const int n_dims = plan.layout.n_dims;
  const Index tile = window.position * plan.groups * Tiles;
  coefficients += (tile + window.group * Tiles) * ceil_div(n_dims, kStepColumns) * kWarpSize;
#pragma unroll 1
  for (int first = window.split * kThreads + warp_index() * kWarpSize; first < window.n_rows;
       first += window.splits * kThreads) {
    Run<Stored, Real, Tiles> run = {window, x + (window.first_row + first) * n_dims, first};
    const unsigned doubts =
        run.complete(reaches + 16 * tile, run.expand(coefficients + lane_index()));
    // To mend one entry costs about as much as two columns of them all.
    const int n_doubts = warp_reduce(__popcll(doubts), Sum());
    2 * n_doubts > min(n_dims, 256) ? run.mend_all() : run.mend_each(doubts);
  }
}
