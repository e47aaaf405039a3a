// Moments for diagonal covariances of many columns, on float64 tensor cores, for the components
// that `are_crowded`. See expansion.cuh and window.cuh.
//
// Launch: 128 threads for 64 columns, with a warp for each tile of 16 components. The groups run
// over the columns first.

#include "mixture/expansion.cuh"

constexpr int kWarps = 4, kPanels = 8;  // of 8 columns

// Adds a component's whitened moments in column j, given its sums of 1, x - centre and its square.
__device__ __noinline__ void add_moments(double* moments, const Mixture& mixture, int k, int j,
                                         double count, double linear, double squares) {
  const double whitener = mixture.whitener(k)[j], away = mixture.mean(k)[j] - mixture.centre()[j];
  const double first = linear - away * count;
  if (j == 0) moments[0] += count;
  moments[1 + j] += first * whitener;
  moments[1 + mixture.n_dims + j] += (squares - away * (linear + first)) * square(whitener);
}

template <typename Stored, typename Real>
__global__ void __launch_bounds__(kWarps* kWarpSize, 2)
    moments_expansion(const Stored* __restrict__ x, const Member* members, double* parameters,
                      Real* tables, WindowPlan plan, double* partials, Index n_partials,
                      const double* __restrict__ reaches) {  // from tabulate_expansion
  const Window<Real> window(members, parameters, tables, plan);
  const int n_components = plan.layout.n_components, n_dims = plan.layout.n_dims;
  const int across = ceil_div(n_dims, 8 * kPanels), left = window.group % across * 8 * kPanels;
  const int top = (window.group / across * kWarps + warp_index()) * 16, last = window.n_rows - 1;
  if (!window.needs_moments(kWarpSize) || top >= n_components) return;
  if (!are_crowded(window, top, reaches)) return;
  const auto column = [&](int panel) { return min(left + 8 * panel + lane_row(), n_dims - 1); };
  double centres[kPanels], counts[2] = {}, sums[kPanels][2][4] = {};
#pragma unroll
  for (int p = 0; p < kPanels; ++p) centres[p] = window.mixture.centre()[column(p)];
  x += window.first_row * n_dims;

  const int stride = window.splits * kWarpSize;
#pragma unroll 1
  for (int first = window.split * kWarpSize; first <= last; first += stride) {
    const int coming = min(first + stride + lane_index(), last);
    prefetch(x + Index(coming) * n_dims + min(left + 16 * warp_index(), n_dims - 1));
    prefetch(window.log_joints(min(top + lane_index() % 16, n_components - 1)) + coming);
#pragma unroll 1
    for (int row = first + 2 * lane_column(); row < first + kWarpSize; row += 8) {
      Stored values[kPanels][2];
#pragma unroll
      for (int at = 0; at < 2 * kPanels; ++at)
        values[at / 2][at % 2] = x[Index(min(row + at % 2, last)) * n_dims + column(at / 2)];
      // A row without weight may hold anything, and its square overflow.
      const bool has_weight[2] = {window.scales()[row] > 0, window.scales()[row + 1] > 0};
      double shares[4];
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        const int k = min(top + at % 2 * 8 + lane_row(), n_components - 1), own = row + at / 2;
        const Real share =
            window.scales()[own] * exp_of_negative(window.log_joints(k)[own] - window.peaks()[own]);
        counts[at % 2] += shares[at] = has_weight[at / 2] ? share : 0;
      }
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        const double away[2] = {has_weight[0] ? values[p][0] - centres[p] : 0,
                                has_weight[1] ? values[p][1] - centres[p] : 0};
        mma(sums[p][0], shares, away);
        mma(sums[p][1], shares, {square(away[0]), square(away[1])});
      }
    }
  }

  for (int half = 0; half < 2; ++half) counts[half] = warp_reduce<4>(counts[half], Sum());
#pragma unroll
  for (int at = 0; at < 4 * kPanels; ++at) {
    const int p = at / 4, e = at % 4;
    const int k = top + e / 2 * 8 + lane_row(), j = left + 8 * p + 2 * lane_column() + e % 2;
    if (k >= n_components || j >= n_dims) continue;
    add_moments(window.moments(partials, k, n_partials), Mixture(window.mixture), k, j,
                counts[e / 2], sums[p][0][e], sums[p][1][e]);
  }
}
