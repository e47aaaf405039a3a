// Moments for diagonal covariances of many columns, subtracting first. There a row has a share in
// few components, so a warp scans the shares and reads only the rows that count. See window.cuh.
//
// Launch: kWarps warps, each with one component and 128 columns. The groups run over the
// columns first.

#include "mixture/expansion.cuh"
#include "mixture/panel.cuh"

constexpr int kWarps = 8, kOwn = 4, kAtOnce = 8, kTogether = 4, kRows = kAtOnce * kWarpSize;
constexpr int kMostSummed = 1024;  // rows, in the working precision

// A warp's moments, and the rows that wait to be added to them. The whole warp calls these.
template <typename Stored, typename Real, bool Gaps>
struct Collector {
  const Window<Real>& window;
  const Stored* x;
  int* waiting;  // (kRows + kWarpSize,), in shared memory
  Index k;
  int column;
  Panel<Real, Gaps, kOwn, kWarpSize> panel = {window.mixture, k, column};
  int n_waiting = 0, n_summed = 0;
  Real least = sizeof(Real) == 4 ? -88 : -746;  // the log of a share that matters, or underflows

  __device__ void offer(int row, Real log_share) {
    const unsigned lanes = __ballot_sync(kAllLanes, log_share > least);
    if (log_share > least) waiting[n_waiting + __popcll(lanes % (1u << lane_index()))] = row;
    n_waiting += __popcll(lanes);
  }

  // Adds the last 32 rows that wait, or all if they are fewer.
  __device__ void take() {
    const int count = min(n_waiting, kWarpSize), n_dims = window.mixture.n_dims;
    n_waiting -= count;
    __syncwarp();
    const int own_row = waiting[n_waiting + min(lane_index(), count - 1)];
    const Real share = lane_index() < count ? window.share(k, own_row) : 0;
    panel.count += warp_reduce(share, Sum());
    if (panel.count > 0) least = max(least, log(panel.count) + kLogOfLostShare);
    unsigned left = __ballot_sync(kAllLanes, share > Real(kNegligibleShare));
    n_summed += __popcll(left);
#pragma unroll 1
    while (left) {  // Several rows are read before any is used. Those past the last repeat it.
      Vector<Real, kOwn> values[kTogether];
      Real own[kTogether];
#pragma unroll
      for (int r = 0, lane = 0; r < kTogether; ++r, left &= left - 1) {
        lane = left ? __ffs(left) - 1 : lane;
        const Stored* row = x + Index(__shfl_sync(kAllLanes, own_row, lane)) * n_dims;
#pragma unroll
        for (int j = 0; j < kOwn; ++j) values[r][j] = row[min(column + j * kWarpSize, n_dims - 1)];
        own[r] = __shfl_sync(kAllLanes, left ? share : 0, lane);
      }
#pragma unroll
      for (int r = 0; r < kTogether; ++r) panel.add(own[r], values[r]);
    }
    __syncwarp();
  }

  __device__ void flush(double* moments) {
    panel.flush(window.mixture, k, column, moments);
    n_summed = 0;
  }
};

template <typename Stored, typename Real, bool Gaps>
__global__ void __launch_bounds__(kWarps* kWarpSize, sizeof(Real) == 4 ? 3 : 2)
    moments_diagonal_wide(const Stored* __restrict__ x, const Member* members, double* parameters,
                          Real* tables, WindowPlan plan, double* partials, Index n_partials,
                          const double* __restrict__ reaches) {  // if moments_expansion helps

  __shared__ int waiting[kWarps][kRows + kWarpSize];
  const Window<Real> window(members, parameters, tables, plan);
  const int n_dims = plan.layout.n_dims, across = ceil_div(n_dims, kOwn * kWarpSize);
  const int column = window.group % across * kOwn * kWarpSize + lane_index();
  const Index k = window.group / across * kWarps + warp_index();
  if (!window.needs_moments(kRows) || k >= plan.layout.n_components) return;
  if (reaches && are_crowded(window, k / 16 * 16, reaches)) return;

  Collector<Stored, Real, Gaps> rows = {window, x + window.first_row * n_dims,
                                        waiting[warp_index()], k, column};
  const int stride = window.splits * kRows;
#pragma unroll 1
  for (int first = window.split * kRows; first < window.n_rows; first += stride) {
    const bool ends = first + stride >= window.n_rows;
    if (!ends) prefetch(window.log_joints(k) + first + stride + kAtOnce * lane_index());
    Real falls[kAtOnce];  // from the row's peak; no log share is higher
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int row = first + i * kWarpSize + lane_index();
      falls[i] = window.log_joints(k)[row] - window.peaks()[row];
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) rows.offer(first + i * kWarpSize + lane_index(), falls[i]);
#pragma unroll 1
    while (rows.n_waiting >= (ends ? 1 : kWarpSize)) rows.take();
    if (ends || rows.n_summed >= kMostSummed) rows.flush(window.moments(partials, k, n_partials));
  }
}
