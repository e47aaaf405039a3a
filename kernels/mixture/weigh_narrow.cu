// Log joint densities under full covariances of few columns, for the runs with `Gaps` or else for
// the others. See narrow.cuh and window.cuh.
//
// Launch: kNarrowWarps warps, each for runs of 32 rows. A block takes every `groups`-th component.

#include "mixture/narrow.cuh"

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
    const RunMarks runs(marks, n_runs, window, plan);
    const int start = window.split * kRun + warp_index() * kWarpSize;
    runs.for_runs(Gaps, start, window.splits * kRun, [&](int first) {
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
        const double squared = tile.distances(mixture.whitener(k), mixture.mean(k));
        window.log_joints(k)[first + own] = log_joint(mixture.offset(k) + offset, squared);
      }
    });
  }
}
