// Fills each missing entry with its conditional mean, from a window's normalised table.
//
// Launch: as gaps.cuh says, with one group. Reference: mixture._reference.score.

#include "mixture/gaps.cuh"

// The gaps of correlated columns, under each component that has a share in the row.
template <typename Stored>
__device__ void fill_row(GappedRow<Stored> gapped, const Window<double>& window, int row,
                         const double* precisions, Stored* out) {
  const Mixture& mixture = window.mixture;
  gapped.across(0, gapped.count, [&](int a) { gapped.spare[a] = 0; });
  for (Index k = 0; k < mixture.n_components; ++k) {
    const double share = window.share(k, row);
    if (!(share > kNegligibleShare)) continue;
    gapped.factor(window, k, precisions);
    gapped.fill([&](int a, double expected) {
      gapped.spare[a] += share * (mixture.mean(k)[gapped.columns[a]] + expected);
    });
  }
  gapped.across(0, gapped.count, [&](int a) { out[gapped.columns[a]] = gapped.spare[a]; });
}

template <typename Stored>
__global__ void __launch_bounds__(kWarpSize, 24)
    impute(const Stored* __restrict__ x, Member* members, double* parameters, double* tables,
           WindowPlan plan,
           Stored* __restrict__ filled,            // (entries, D)
           const double* __restrict__ precisions,  // or null, if the columns are independent
           double* workspaces, Index most_missing, Index n_tasks) {
  const int n = plan.layout.n_dims;
  for (Index task = blockIdx.x; task < n_tasks; task += gridDim.x) {
    const Window<double> window(members, parameters, tables, plan, task);
    const Stored* rows = x + window.first_row * n;
    Stored* out = filled + window.first_entry * n;
    for (int first = window.split * kWarpSize; first < window.n_rows;
         first += window.splits * kWarpSize) {
      const Index own = first + lane_index();
      // A row that is too far from every component keeps its gaps.
      const bool is_lost = own < window.n_rows && !isfinite(window.scales()[own]);
      if (is_lost) members[window.position].setbacks = 1;
      bool is_wanted = false;
      for (int j = 0; j < n && own < window.n_rows; ++j) {
        double value = rows[own * n + j];
        if (isnan(value) && !is_lost) {
          is_wanted = precisions, value = 0;
          for (Index k = 0; k < plan.layout.n_components && !precisions; ++k)
            value += window.share(k, own) * window.mixture.mean(k)[j];
        }
        out[own * n + j] = value;
      }
      for (unsigned left = __ballot_sync(kAllLanes, is_wanted); left; left &= left - 1) {
        const Index row = first + __ffs(left) - 1;
        const GappedRow<Stored> gapped(rows + row * n, n, workspaces, most_missing);
        fill_row(gapped, window, row, precisions, out + row * n);
      }
    }
  }
}
