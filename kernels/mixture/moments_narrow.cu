// Moments of x - mean for full covariances of few columns, in the runs that have no gaps. See
// narrow.cuh and window.cuh.
//
// Launch: kNarrowWarps warps, which take the same rows and `Own` components each.

#include "mixture/narrow.cuh"
#include "mixture/narrow_moments.cuh"

template <typename Stored, int Dims, int Own>
__global__ void __launch_bounds__(kNarrowWarps* kWarpSize, Dims <= 16 && Own <= 3 ? 3 : 2)
    moments_narrow(const Stored* __restrict__ x, const Member* members, double* parameters,
                   double* tables, WindowPlan plan, double* partials, Index n_partials,
                   const unsigned char* __restrict__ marks, Index n_runs) {
  constexpr int kPanels = Moments<Dims>::kPanels;
  const Window<double> window(members, parameters, tables, plan);
  const Mixture& mixture = window.mixture;
  const int own = (window.group * kNarrowWarps + warp_index()) * Own;
  if (!window.needs_moments(kWarpSize) || own >= mixture.n_components) return;
  // Components and columns past the last repeat it, and are never written.
  const auto component = [&](int c) { return min(own + c, int(mixture.n_components) - 1); };
  const auto column = [&](int i) { return min(8 * i + lane_row(), Dims - 1); };
  Moments<Dims> moments[Own];
  double means[Own][kPanels];
#pragma unroll
  for (int at = 0; at < Own * kPanels; ++at)
    means[at / kPanels][at % kPanels] = mixture.mean(component(at / kPanels))[column(at % kPanels)];
  x += window.first_row * Dims;

  const int stride = window.splits * kWarpSize, last = window.n_rows - 1;
  const RunMarks runs(marks, n_runs, window, plan);
  runs.for_runs(false, window.split * kWarpSize, stride, [&](int first) {
    // A warp is through its run sooner than memory answers, so it asks for the next one now.
    const int coming = min(first + stride + lane_index(), last);
    prefetch(x + Index(coming) * Dims), prefetch(window.peaks() + coming);
    prefetch(window.scales() + coming);
    const double peak = window.peaks()[first + lane_index()];
    const double scale = window.scales()[first + lane_index()];
    double shares[Own];
    bool counts = false;
#pragma unroll
    for (int c = 0; c < Own; ++c) {
      const double* terms = window.log_joints(component(c));
      prefetch(terms + coming);
      const double ratio = exp_of_negative(terms[first + lane_index()] - peak);
      moments[c].count += shares[c] = scale > 0 ? scale * ratio : 0;
      counts |= shares[c] > kNegligibleShare;
    }
    if (!__any_sync(kAllLanes, counts)) return;
#pragma unroll(Dims <= 16 ? 4 : 2)
    for (int top = 0; top < kWarpSize; top += 8) {
      typename Moments<Dims>::Rows rows, away;
#pragma unroll
      for (int at = 0; at < 2 * kPanels; ++at) {
        const int row = min(first + top + 4 * (at % 2) + lane_column(), last);
        rows[at / 2][at % 2] = x[Index(row) * Dims + column(at / 2)];
      }
#pragma unroll
      for (int c = 0; c < Own; ++c) {
#pragma unroll
        for (int at = 0; at < 2 * kPanels; ++at)
          away[at / 2][at % 2] = rows[at / 2][at % 2] - means[c][at / 2];
        moments[c].template add<true>(away, top, shares[c]);
      }
    }
  });
#pragma unroll
  for (int c = 0; c < Own; ++c) {
    if (own + c < mixture.n_components && __any_sync(kAllLanes, moments[c].count != 0))
      moments[c].flush(window.moments(partials, own + c, n_partials));
  }
}
