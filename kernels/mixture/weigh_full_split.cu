// Log joint densities under full covariances, on tensor cores. See window.cuh.
//
// Launch: a warp for each component of a group, up to kMostWarps.

#include "mixture/split_full.cuh"

template <int Tiles>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, Tiles <= 2 ? 2 : 1)
    weigh_full_split(const float* __restrict__ x, const Member* members, double* parameters,
                     float* tables, WindowPlan plan) {
  __shared__ RowRuns<Tiles> rows;
  const Window<float> window(members, parameters, tables, plan);
  if (window.split * rows.kRows >= window.n_rows) return;
  const Index own = window.group * warp_count() + warp_index();
  const Index k = min(own, plan.layout.n_components - 1);
  const SplitWhitener<Tiles> whitener(window.mixture, k);
  const double offset = window.mixture.offset(k);
  float* out = window.log_joints(k) + 4 * lane_column() + lane_row() % 4;

  rows.for_each(x, window, [&](int first, const auto& run) {
    if (own != k) return;
#pragma unroll 2
    for (int step = 0; step < rows.kRows; step += kStep) {
      float y[Tiles][2][4], distances[4] = {};
      whitener.whiten(run, step, y);
#pragma unroll
      for (int i = 0; i < Tiles; ++i) {
#pragma unroll
        for (int at = 0; at < 8; ++at)
          distances[at / 4 * 2 + at % 2] += square(y[i][at / 4][at % 4]);
      }
      const float distance = warp_transposed_sum<4, 4>(distances);
      if (lane_row() < 4) out[first + step] = log_joint(offset, distance);
    }
  });
}
