// Log joint densities under full covariances of few columns, for the runs with `Gaps` or else for
// the others. See narrow.cuh and window.cuh.
//
// Launch: kNarrowWarps warps, each for runs of 32 rows. A block takes every `groups`-th component.

#include "mixture/narrow.cuh"

// The squared length of W (row - mean) for each of the tile's rows, of which a lane gets row
// 8 * lane_column() + lane_row(). The whole warp calls this.
template <int Dims, bool Gaps>
__device__ double distance(const RowTile<Dims, Gaps>& tile, const double* __restrict__ whitener,
                           const double* __restrict__ mean) {
  constexpr int kSteps = ceil_div(Dims, 8);
  double y[kSteps][2][4] = {}, squares[4] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int columns[2] = {8 * step + lane_column(), 8 * step + 4 + lane_column()};
    double a[2][4];
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      const double centre = mean && columns[s] < Dims ? mean[columns[s]] : 0;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        a[i / 2][2 * s + i % 2] = tile.row(8 * i + lane_row())[columns[s]] - centre;
    }
#pragma unroll
    for (int panel = step; panel < kSteps; ++panel) {
      const int entry = 8 * panel + lane_row();
      double b[2];
#pragma unroll
      for (int s = 0; s < 2; ++s)
        b[s] = entry < Dims && columns[s] < Dims ? whitener[entry * Dims + columns[s]] : 0;
      mma(y[panel][0], a[0], b);
      mma(y[panel][1], a[1], b);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) squares[i / 2] += square(y[step][i / 4][i % 4]);
  }
  return warp_transposed_sum<4, 1, 4>(squares);
}

template <typename Stored, int Dims, bool Gaps>
__global__ void __launch_bounds__(kNarrowWarps* kWarpSize, kLeastBlocks<Dims>)
    weigh_narrow(const Stored* __restrict__ x, const Member* members, double* parameters,
                 double* tables, WindowPlan plan, const unsigned char* __restrict__ marks,
                 Index n_runs,
                 const double* __restrict__ precisions,  // (members, K, D, D) if there are gaps
                 double* workspaces, Index most_missing, Index n_tasks) {
  constexpr int kRun = kNarrowWarps * kWarpSize;
  const RowTile<Dims, Gaps> tile;
  const int own = 8 * lane_column() + lane_row();
  tile.clear();
  for (Index task = blockIdx.x; task < n_tasks; task += gridDim.x) {
    const Window<double> window(members, parameters, tables, plan, task);
    const Mixture& mixture = window.mixture;
    const GapMarks gaps(marks, n_runs, window, plan);
    const int start = window.split * kRun + warp_index() * kWarpSize;
    gaps.for_runs(Gaps, start, window.splits * kRun, [&](int first) {
      tile.load(x + (window.first_row + first) * Dims, window.n_rows - first);
      NarrowRow<Dims> row;
      if constexpr (Gaps) row.read(tile, workspaces, most_missing);
#pragma unroll 1
      for (Index k = window.group; k < mixture.n_components; k += plan.groups) {
        double offset = 0;
        if constexpr (Gaps) {  // The density at the completed row, over that of the gaps given the
                               // rest.
          const double* precision =
              precisions + (window.position * mixture.n_components + k) * Dims * Dims;
          __syncwarp();
          offset = 0.5 * kLog2Pi * row.n_gaps() -
                   row.complete(mixture, k, precision, tile.row(lane_index()));
          offset = __shfl_sync(kAllLanes, offset, own);
          __syncwarp();
        }
        const double squared =
            distance(tile, mixture.whitener(k), Gaps ? nullptr : mixture.mean(k));
        window.log_joints(k)[first + own] = log_joint(mixture.offset(k) + offset, squared);
      }
    });
  }
}
