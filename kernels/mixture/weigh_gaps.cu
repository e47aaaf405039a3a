// Log joint densities of rows with missing entries, under full covariances. See window.cuh.
//
// Launch: as gaps.cuh says. A task takes every `groups`-th component.

#include "mixture/gaps.cuh"

template <typename Stored>
__global__ void __launch_bounds__(kGapRows)
    weigh_gaps(const Stored* __restrict__ x, const Member* members, double* parameters,
               double* tables, WindowPlan plan, double* workspaces, Index most_missing,
               Index n_tasks) {
  GappedRow gapped(workspaces, plan.layout.n_dims, most_missing);
  for (Index task = blockIdx.x; task < n_tasks; task += gridDim.x) {
    const Window<double> window(members, parameters, tables, plan, task);
    for (int row = window.split * kGapRows + threadIdx.x; row < window.n_rows;
         row += window.splits * kGapRows) {
      const Stored* own = x + (window.first_row + row) * plan.layout.n_dims;
      for (Index k = window.group; k < plan.layout.n_components; k += plan.groups) {
        window.log_joints(k)[row] = gapped.whiten(own, window.mixture, k);
      }
    }
  }
}
