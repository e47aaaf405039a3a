// Expected moments of x - mean for full covariances of few columns, in the runs that have gaps. See
// narrow.cuh and window.cuh.
//
// Launch: kNarrowWarps warps, which take the same rows and a component each.

#include "mixture/narrow.cuh"
#include "mixture/narrow_moments.cuh"

// The whole warp calls these two.
template <bool Observed, int Dims>
__device__ void add_tile(Moments<Dims>& moments, const RowTile<Dims, true>& tile, double share) {
#pragma unroll
  for (int top = 0; top < kWarpSize; top += 8) {
    typename Moments<Dims>::Rows away;
#pragma unroll
    for (int at = 0; at < 2 * moments.kPanels; ++at)
      away[at / 2][at % 2] = tile.row(top + 4 * (at % 2) + lane_column())[at / 2 * 8 + lane_row()];
    moments.template add<Observed>(away, top, share);
  }
}

// The lanes' rows of inverse(L) go through the tile one after another, with no room between.
template <int Dims>
__device__ void add_gaps(Moments<Dims>& moments, const RowTile<Dims, true>& tile,
                         NarrowRow<Dims>& row, double share) {
  const int n_own = share > 0 ? row.n_gaps() : 0, end = warp_inclusive_scan(n_own, Sum());
  const int start = end - n_own, total = __shfl_sync(kAllLanes, end, kWarpSize - 1);
  const double root = sqrt(share);
  row.with_factor([](auto& gaps) { gaps.invert(); });
#pragma unroll 1
  for (int top = 0; top < total; top += kWarpSize) {
    tile.clear();
    row.with_factor([&](auto& gaps) {
      gaps.up_to(n_own, [&](int a) {
        if (unsigned(start + a - top) >= kWarpSize) return;
        double* own = tile.row(start + a - top);
        gaps.up_to(a + 1, [&](int b) { own[gaps.column(b)] = root * gaps.at(a, b); });
      });
    });
    __syncwarp();
    add_tile<false>(moments, tile, 1);
  }
}

template <typename Stored, int Dims>
__global__ void __launch_bounds__(kNarrowWarps* kWarpSize, kLeastBlocks<Dims>)
    moments_narrow_gaps(const Stored* __restrict__ x, const Member* members, double* parameters,
                        double* tables, WindowPlan plan, double* partials, Index n_partials,
                        const unsigned char* __restrict__ marks, Index n_runs,
                        const double* __restrict__ precisions,  // (members, K, D, D)
                        double* workspaces, Index most_missing, Index n_tasks) {
  const RowTile<Dims, true> tile;
  tile.clear();
  for (Index task = blockIdx.x; task < n_tasks; task += gridDim.x) {
    const Window<double> window(members, parameters, tables, plan, task);
    const Mixture& mixture = window.mixture;
    const Index k = Index(window.group) * kNarrowWarps + warp_index();
    if (!window.needs_moments(kWarpSize) || k >= mixture.n_components) continue;
    const double* precision =
        precisions + (window.position * mixture.n_components + k) * Dims * Dims;
    Moments<Dims> moments;
    const RunMarks runs(marks, n_runs, window, plan);
    runs.for_runs(true, window.split * kWarpSize, window.splits * kWarpSize, [&](int first) {
      const double share = window.share(k, first + lane_index());
      moments.count += share;
      if (!__any_sync(kAllLanes, share > kNegligibleShare)) return;
      tile.load(x + (window.first_row + first) * Dims, window.n_rows - first);
      NarrowRow<Dims> row;
      row.read(tile, workspaces, most_missing);
      row.complete(mixture, k, precision, tile.row(lane_index()));
      __syncwarp();
      add_tile<true>(moments, tile, share);
      add_gaps(moments, tile, row, share);
    });
    if (__any_sync(kAllLanes, moments.count != 0))
      moments.flush(window.moments(partials, k, n_partials));
  }
}
