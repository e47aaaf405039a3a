// Moments for diagonal covariances of many columns, subtracting first. There a row has a share in
// few components, so a warp scans the shares and reads only the rows that count. See window.cuh.
//
// Launch: kWarps warps, each with one component and 128 columns. The groups run over the
// columns first.

#include "mixture/panel.cuh"
#include "mixture/window.cuh"

constexpr int kWarps = 8, kOwn = 4, kAtOnce = 8, kTogether = 3, kRows = kAtOnce * kWarpSize;
constexpr int kMostSummed = 1024;  // rows, in the working precision

template <typename Stored, typename Real, bool Gaps>
__global__ void __launch_bounds__(kWarps* kWarpSize, sizeof(Real) == 4 ? 3 : 2)
    moments_diagonal_wide(const Stored* __restrict__ x, const Member* members, double* parameters,
                          Real* tables, WindowPlan plan, double* partials) {
  const Window<Real> window(members, parameters, tables, plan);
  const Mixture& mixture = window.mixture;
  const int n_dims = mixture.n_dims, across = ceil_div(n_dims, kOwn * kWarpSize);
  const int column = window.group % across * kOwn * kWarpSize + lane_index();
  const Index k = window.group / across * kWarps + warp_index();
  if (!window.needs_moments(kRows) || k >= mixture.n_components) return;

  Panel<Real, Gaps, kOwn, kWarpSize> panel(mixture, k, column);
  // Where float32 underflows, and where float64 does.
  constexpr Real kLeast = sizeof(Real) == 4 ? -88 : -746;
  // Negligible shares matter only to the count, and only until a row has counted.
  const Real negligible = max(kLeast, Real(log(kNegligibleShare)));
  Real least = column < kWarpSize ? kLeast : negligible;
  Real faint = 0;  // this lane's shares that add only to the count
  int n_summed = 0;
#pragma unroll 1
  for (int first = window.split * kRows; first < window.n_rows; first += window.splits * kRows) {
    Real falls[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * kWarpSize + lane_index();
      falls[i] = window.log_joints(k)[row] - window.peaks()[row];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int top = first + i * kWarpSize;
      const Real share = falls[i] > least ? window.share(k, top + lane_index()) : 0;
      const bool counts = share > Real(kNegligibleShare);
      faint += counts ? 0 : share;
      unsigned left = __ballot_sync(kAllLanes, counts);
      n_summed += __popcll(left);
      if (left) least = negligible;
#pragma unroll 1
      while (left) {  // Several rows are read before any is used. Those past the last repeat it.
        Vector<Real, kOwn> values[kTogether];
        Real own[kTogether];
#pragma unroll
        for (int r = 0, lane = 0; r < kTogether; ++r, left &= left - 1) {
          lane = left ? __ffs(left) - 1 : lane;
          const Stored* row = x + (window.first_row + top + lane) * n_dims;
#pragma unroll
          for (int j = 0; j < kOwn; ++j)
            values[r][j] = row[min(column + j * kWarpSize, n_dims - 1)];
          own[r] = __shfl_sync(kAllLanes, left ? share : 0, lane);
        }
#pragma unroll
        for (int r = 0; r < kTogether; ++r) panel.count += own[r], panel.add(own[r], values[r]);
      }
    }
    if (n_summed >= kMostSummed)
      panel.flush(mixture, k, column, window.moments(partials, k)), n_summed = 0;
  }
  panel.count += warp_reduce(faint, Sum());
  panel.flush(mixture, k, column, window.moments(partials, k));
}
