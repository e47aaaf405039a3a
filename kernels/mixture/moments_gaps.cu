// Expected moments of rows with missing entries, under full covariances. See window.cuh.
//
// Launch: as gaps.cuh says. A task takes every `groups`-th component.

#include "gaussian/patches.cuh"
#include "mixture/gaps.cuh"

template <typename Stored>
__global__ void __launch_bounds__(kGapRows)
    moments_gaps(const Stored* __restrict__ x, const Member* members, double* parameters,
                 double* tables, WindowPlan plan, double* partials, double* workspaces,
                 Index most_missing, Index n_tasks) {
  __shared__ __align__(16) double shares[kGapRows];
  const int n_dims = plan.layout.n_dims;
  GappedRow gapped(workspaces, n_dims, most_missing);
  for (Index task = blockIdx.x; task < n_tasks; task += gridDim.x) {
    const Window<double> window(members, parameters, tables, plan, task);
    if (!window.needs_moments(kGapRows)) continue;
    for (int first = window.split * kGapRows; first < window.n_rows;
         first += window.splits * kGapRows) {
      const int row = first + threadIdx.x;
      for (Index k = window.group; k < plan.layout.n_components; k += plan.groups) {
        const double share = shares[threadIdx.x] = window.share(k, row);
        if (share > 0) gapped.whiten(x + (window.first_row + row) * n_dims, window.mixture, k);
        const int n_points = share > 0 ? 1 + gapped.n_missing : 0;
        for (int point = 0; __syncthreads_or(point < n_points); ++point) {
          gapped.entry(point, -1) = point == 0;
          for (int i = 0; i < n_dims && point >= n_points; ++i) gapped.entry(point, i) = 0;
          __syncthreads();
          add_moments<kGapRows>(gapped.tile(point), shares, n_dims, window.moments(partials, k));
        }
      }
    }
  }
}
