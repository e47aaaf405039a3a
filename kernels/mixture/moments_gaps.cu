// Adds the covariance of each row's gaps to the moments of the completed rows. See window.cuh.
//
// Launch: as gaps.cuh says, with a group for each component.

#include "mixture/gaps.cuh"

template <typename Stored>
__global__ void __launch_bounds__(kWarpSize, 24)
    moments_gaps(const Stored* __restrict__ x, const Member* members, double* parameters,
                 double* tables, WindowPlan plan, double* partials, Index n_partials,
                 const double* __restrict__ precisions, double* workspaces, Index most_missing,
                 Index n_tasks) {
  const int n = plan.layout.n_dims;
  for (Index task = blockIdx.x; task < n_tasks; task += gridDim.x) {
    const Window<double> window(members, parameters, tables, plan, task);
    if (!window.needs_moments(kWarpSize)) continue;
    double* moments = window.moments(partials, window.group, n_partials);
    for (int first = window.split * kWarpSize; first < window.n_rows;
         first += window.splits * kWarpSize) {
      const double own_share = window.share(window.group, first + lane_index());
      for (unsigned left = __ballot_sync(kAllLanes, own_share > kNegligibleShare); left;
           left &= left - 1) {
        const int lane = __ffs(left) - 1;
        const double share = __shfl_sync(kAllLanes, own_share, lane);
        GappedRow<Stored> gapped(x + (window.first_row + first + lane) * n, n, workspaces,
                                 most_missing);
        gapped.factor(window, window.group, precisions);
        // No other warp adds to these, so the order is fixed. An atomic spares the wait for a load.
        gapped.for_covariances([&](int i, int j, double covariance) {
#if __CUDA_ARCH__ >= 600
          atomicAdd(moments + triangle_index(i + 1, j + 1), share * covariance);
#else  // Maxwell has none in float64.
          moments[triangle_index(i + 1, j + 1)] += share * covariance;
#endif
        });
      }
    }
  }
}
