// Log joint densities under a tied covariance, for the marked runs. See tied.cuh and window.cuh.
//
// Launch: kNarrowWarps warps, each for runs of 32 rows. A block takes every `groups`-th eight
// components.

#include "mixture/tied.cuh"

template <typename Stored, int Dims>
__global__ void __launch_bounds__(kNarrowWarps* kWarpSize, kLeastBlocks<Dims>)
    weigh_tied(const Stored* __restrict__ x, const Member* members, double* parameters,
               double* tables, WindowPlan plan, const unsigned char* __restrict__ marks,
               Index n_runs, double* tied) {
  constexpr int kRun = kNarrowWarps * kWarpSize, kSteps = ceil_div(Dims, 8);
  const Window<double> window(members, parameters, tables, plan);
  const Mixture& mixture = window.mixture;
  const TiedTable table(tied, window.position, plan.layout);
  const int n_components = mixture.n_components, stride = window.splits * kRun;
  const RowTile<Dims, false> tile;
  tile.clear();
  const RunMarks runs(marks, n_runs, window, plan);
  runs.for_runs(true, window.split * kRun + warp_index() * kWarpSize, stride, [&](int first) {
    prefetch(x + (window.first_row + min(first + stride + lane_index(), window.n_rows - 1)) * Dims);
    tile.load(x + (window.first_row + first) * Dims, window.n_rows - first);
    const double own = tile.distances(mixture.whitener(0), table.centre());
    double lengths[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) lengths[i] = __shfl_sync(kAllLanes, own, 4 * lane_row() + i);
#pragma unroll 1
    for (int top = 8 * window.group; top < n_components; top += 8 * plan.groups) {
      const double* slope = table.slope(min(top + lane_row(), n_components - 1));
      double products[2][4] = {};
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        double a[2][4], b[2];
        tile.operands(step, table.centre(), a);
        tile.operand(step, slope, b);
        mma(products[0], a[0], b), mma(products[1], a[1], b);
      }
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const int k = top + 2 * lane_column() + e;
        if (k >= n_components) break;
        const double offset = mixture.offset(k), reach = table.reach(k);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          window.log_joints(k)[first + 8 * i + lane_row()] =
              log_joint(offset, lengths[i] + products[i / 2][i % 2 * 2 + e] + reach);
        }
      }
    }
  });
}
