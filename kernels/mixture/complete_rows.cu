// Each row's difference from each component's mean, with its gaps at their expected values.
//
// Launch: as gaps.cuh says, with a group for each component.

#include "mixture/gaps.cuh"
#include "mixture/window_rows.cuh"

template <typename Stored>
__global__ void __launch_bounds__(kWarpSize, 24)
    complete_rows(const Stored* __restrict__ x, const Member* members, double* parameters,
                  double* tables, WindowPlan plan, double* __restrict__ completed,
                  const double* __restrict__ precisions, double* workspaces, Index most_missing,
                  Index n_tasks) {
  const int n = plan.layout.n_dims;
  for (Index task = blockIdx.x; task < n_tasks; task += gridDim.x) {
    const Window<double> window(members, parameters, tables, plan, task);
    const Index k = window.group;
    for (int row = window.split; row < window.n_rows; row += window.splits) {
      GappedRow<Stored> gapped(x + (window.first_row + row) * n, n, workspaces, most_missing);
      double* out = completed + first_completed(window, k) + Index(row) * (n + 1);
      gapped.across(0, n, [&](int j) { out[j] = gapped.difference(window.mixture.mean(k), j); });
      double correction = 0;
      if (gapped.count) {
        gapped.factor(window, k, precisions);
        gapped.fill([&](int a, double expected) { out[gapped.columns[a]] = expected; });
        correction = gapped.log_correction();
      }
      if (lane_index() == 0) out[n] = correction;
    }
  }
}
