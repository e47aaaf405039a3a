// Moments for diagonal covariances, subtracting first. With Gaps, NaN in x counts by its expected
// moments. See window.cuh.
//
// Launch: up to 8 warps. A lane takes one of the block's 32 components, and a warp 8 of its
// columns. The groups run over the columns first.

#include "mixture/window.cuh"

constexpr int kRows = 32, kPanel = 8, kMostColumns = 8 * kPanel;
constexpr int kRunsPerFlush = 32;  // of rows, summed in the working precision

// Moments of u = (x - high) * scale. The scale is a power of two, so one product subtracts exactly.
template <typename Real, bool Gaps>
struct Panel {
  Real scale[kPanel], shift[kPanel], first[kPanel] = {}, second[kPanel] = {}, count = 0;
  Real missing[kPanel] = {};

  __device__ Panel(const Mixture& mixture, Index k, int column) {
#pragma unroll
    for (int j = 0; j < kPanel; ++j) {
      const Index at = min(Index(column + j), mixture.n_dims - 1);
      scale[j] = Real(round_down_to_power_of_two(mixture.whitener(k)[at]));
      shift[j] = -Real(mixture.mean(k)[at]) * scale[j];
    }
  }

  __device__ void add(Real share, const Real* row) {
    const Vector<Real, kPanel> x = load_vector<kPanel>(row);
#pragma unroll
    for (int j = 0; j < kPanel; ++j) {
      const bool absent = Gaps && isnan(x[j]);
      const Real u = absent ? 0 : x[j] * scale[j] + shift[j], weighted = share * u;
      first[j] += weighted;
      second[j] += weighted * u;
      if (absent) missing[j] += share;
    }
  }

  // Adds the moments of y = u * ratio + bias to `moments`, and starts afresh.
  __device__ void flush(const Mixture& mixture, Index k, int column, double* moments) {
    if (column == 0) moments[0] += count;
#pragma unroll
    for (int j = 0; j < kPanel; ++j) {
      if (column + j >= mixture.n_dims) break;
      const double mean = mixture.mean(k)[column + j], whitener = mixture.whitener(k)[column + j];
      const double ratio = whitener / scale[j], bias = (Real(mean) - mean) * whitener;
      const double sum = ratio * first[j] + bias * count;
      moments[1 + column + j] += sum;
      moments[1 + mixture.n_dims + column + j] +=
          square(ratio) * second[j] + bias * (ratio * first[j] + sum) + missing[j];
      first[j] = second[j] = missing[j] = 0;
    }
    count = 0;
  }
};

template <typename Stored, typename Real, bool Gaps>
__global__ void __launch_bounds__(256)
    moments_diagonal(const Stored* __restrict__ x, const Member* members, double* parameters,
                     Real* tables, WindowPlan plan, double* partials) {
  __shared__ __align__(16) Real shares[kWarpSize][kRows + 4];  // padded across the banks
  __shared__ __align__(16) Real rows[kRows][kMostColumns + kPanel];
  const Window<Real> window(members, parameters, tables, plan);
  if (!window.needs_moments(kRows)) return;
  const Mixture& mixture = window.mixture;
  const int n_dims = mixture.n_dims, across = ceil_div(n_dims, kMostColumns);
  const int own = warp_index() * kPanel, column = window.group % across * kMostColumns + own;
  const Index first_component = window.group / across * kWarpSize;
  const int n_own = min(mixture.n_components - first_component, Index(kWarpSize));
  const Index k = first_component + min(lane_index(), n_own - 1);
  const bool writes = lane_index() < n_own && column < n_dims;

  Panel<Real, Gaps> panel(mixture, k, column);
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
      rows[top + i * kDown][own + lane_index() % kPanel] = values[i];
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
        if (four[i] > Real(kNegligibleShare)) panel.add(four[i], rows[row + i] + own);
      }
    }
    if (writes && (run % kRunsPerFlush == 0 || first + stride >= window.n_rows)) {
      panel.flush(mixture, k, column, window.moments(partials, k));
    }
  }
}
