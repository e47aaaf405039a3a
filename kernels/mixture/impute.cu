// Fills each missing entry with its conditional mean, from a window's normalised table.
//
// Launch: as gaps.cuh says, with one group. Reference: mixture._reference.score.

#include "mixture/gaps.cuh"

template <typename Stored>
__global__ void __launch_bounds__(kGapRows)
    impute(const Stored* __restrict__ x, const Member* members, double* parameters, double* tables,
           WindowPlan plan,
           Stored* __restrict__ filled,  // (entries, D)
           double* workspaces,           // with room for one more point than the gaps need
           Index most_missing, Index n_tasks) {
  const int n_dims = plan.layout.n_dims, sums = most_missing;
  GappedRow gapped(workspaces, n_dims, most_missing);
  for (Index task = blockIdx.x; task < n_tasks; task += gridDim.x) {
    const Window<double> window(members, parameters, tables, plan, task);
    const Mixture& mixture = window.mixture;
    for (int row = window.split * kGapRows + threadIdx.x; row < window.n_rows;
         row += window.splits * kGapRows) {
      const Stored* own = x + (window.first_row + row) * n_dims;
      bool complete = true;
      for (int j = 0; j < n_dims; ++j) {
        complete &= !isnan(own[j]);
        gapped.entry(sums, j) = window.scales()[row] > 0 ? 0 : not_a_number<double>();
      }
      for (Index k = 0; k < mixture.n_components && !complete; ++k) {
        const double share = window.share(k, row);
        if (!(share > 0)) continue;
        if (!mixture.diagonal) gapped.whiten(own, mixture, k);
        for (int j = 0; j < n_dims; ++j) {
          if (!isnan(own[j])) continue;
          double expected = mixture.mean(k)[j];
          for (int i = 0; i <= j && !mixture.diagonal; ++i) {
            expected += mixture.factor(k)[j * n_dims + i] * gapped.entry(0, i);
          }
          gapped.entry(sums, j) += share * expected;
        }
      }
      Stored* out = filled + (window.first_entry + row) * n_dims;
      for (int j = 0; j < n_dims; ++j)
        out[j] = isnan(own[j]) ? Stored(gapped.entry(sums, j)) : own[j];
    }
  }
}
