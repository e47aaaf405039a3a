// Moments for diagonal covariances of up to 64 columns, subtracting first. See window.cuh.
//
// Launch: up to 8 warps. A lane takes one of the block's 32 components, and a warp 8 of its
// columns.

#include "mixture/panel.cuh"
#include "mixture/window.cuh"

constexpr int kRows = 32, kPanel = 8, kMostColumns = 8 * kPanel;
constexpr int kRunsPerFlush = 32;  // of rows, summed in the working precision

template <typename Stored, typename Real, bool Gaps>
__global__ void __launch_bounds__(256)
    moments_diagonal(const Stored* __restrict__ x, const Member* members, double* parameters,
                     Real* tables, WindowPlan plan, double* partials) {
  __shared__ __align__(16) Real shares[kWarpSize][kRows + 4];  // padded across the banks
  __shared__ __align__(16) Real rows[kRows][kMostColumns + kPanel];
  const Window<Real> window(members, parameters, tables, plan);
  if (!window.needs_moments(kRows)) return;
  const Mixture& mixture = window.mixture;
  const int n_dims = mixture.n_dims;
  const int column = warp_index() * kPanel;
  const Index first_component = window.group * kWarpSize;
  const int n_own = min(mixture.n_components - first_component, Index(kWarpSize));
  const Index k = first_component + min(lane_index(), n_own - 1);
  const bool writes = lane_index() < n_own && column < n_dims;

  Panel<Real, Gaps, kPanel, 1> panel(mixture, k, column);
  const int stride = window.splits * kRows;
#pragma unroll 1
  for (int first = window.split * kRows, run = 1; first < window.n_rows; first += stride, ++run) {
    // No load is conditional, so that they are in flight together.
    constexpr int kDown = kWarpSize / kPanel;
    const Stored* source = x + (window.first_row + first) * n_dims;
    const int j = min(column + lane_index() % kPanel, n_dims - 1), top = lane_index() / kPanel;
    Stored values[kRows / kDown];
#pragma unroll
    for (int i = 0; i < kRows / kDown; ++i) {
      values[i] = source[min(top + i * kDown, window.n_rows - first - 1) * n_dims + j];
    }
    const Real peak = window.peaks()[first + lane_index()];
    const Real scale = window.scales()[first + lane_index()];
    const Real* table = window.log_joints(first_component) + first + lane_index();
    __syncthreads();
#pragma unroll 1
    for (int c = 4 * warp_index(); c < n_own; c += 4 * warp_count()) {
      Real log_joints[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        log_joints[i] = table[Index(min(c + i, n_own - 1)) * window.width];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        shares[c + i][lane_index()] = window.share(log_joints[i], peak, scale);
    }
#pragma unroll
    for (int i = 0; i < kRows / kDown; ++i)
      rows[top + i * kDown][column + lane_index() % kPanel] = values[i];
    __syncthreads();
#pragma unroll 2
    for (int row = 0; row < kRows && writes; row += 4) {
      // Clusters too far apart to expand leave most shares zero, and whole warps skip.
      const Vector<Real, 4> four = load_vector<4>(shares[lane_index()] + row);
      const Real total = (four[0] + four[1]) + (four[2] + four[3]);
      if (total > 0) panel.count += total;
      if (!(total > Real(kNegligibleShare))) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (four[i] > Real(kNegligibleShare))
          panel.add(four[i], load_vector<kPanel>(rows[row + i] + column));
      }
    }
    if (writes && (run % kRunsPerFlush == 0 || first + stride >= window.n_rows)) {
      panel.flush(mixture, k, column, window.moments(partials, k));
    }
  }
}
