// Log joint densities under diagonal covariances, subtracting first. With Gaps, NaN in x is
// marginalised. See window.cuh.
//
// Launch: 128 threads. A block takes 32 components, and a thread 8 of those for 4 rows.

#include "mixture/window.cuh"

constexpr int kThreads = 128, kRows = 128, kGroup = 32, kOwnComponents = 8, kOwnRows = 4;
constexpr int kColumns = 16;  // staged at a time; summing by stages also rounds less

template <typename Real>
struct Stage {
  Real x[kColumns][kRows + 4];  // The padding spreads the transposing stores over the banks.
  // y = (x - high) * whitener + bias. In place of y^2, a missing entry cancels its normaliser.
  Real high[kColumns][kGroup + 4], whitener[kColumns][kGroup + 4], bias[kColumns][kGroup + 4];
  Real missing[kColumns][kGroup + 4];
};

template <bool Gaps, typename Stored, typename Real>
__device__ void fill(Stage<Real>& stage, const Stored* x, int n_rows, const Mixture& mixture,
                     Index first_component, int first_column, int n_columns) {
  constexpr int kDown = kThreads / kColumns;
  const int j = threadIdx.x % kColumns, top = threadIdx.x / kColumns, n_dims = mixture.n_dims;
  if (j >= n_columns) return;
  // All loads come first and none is conditional, so that they are in flight together.
  Stored values[kRows / kDown];
  double means[kGroup / kDown], whiteners[kGroup / kDown];
#pragma unroll
  for (int i = 0; i < kRows / kDown; ++i) {
    values[i] = x[min(top + i * kDown, n_rows - 1) * n_dims + first_column + j];
  }
#pragma unroll
  for (int i = 0; i < kGroup / kDown; ++i) {
    const Index k = min(first_component + top + i * kDown, mixture.n_components - 1);
    means[i] = mixture.mean(k)[first_column + j];
    whiteners[i] = mixture.whitener(k)[first_column + j];
  }
#pragma unroll
  for (int i = 0; i < kRows / kDown; ++i) stage.x[j][top + i * kDown] = values[i];
#pragma unroll
  for (int i = 0; i < kGroup / kDown; ++i) {
    const int c = top + i * kDown;
    stage.high[j][c] = Real(means[i]);
    stage.whitener[j][c] = Real(whiteners[i]);
    stage.bias[j][c] = Real((Real(means[i]) - means[i]) * whiteners[i]);
    if constexpr (Gaps) stage.missing[j][c] = 2 * log(whiteners[i]) - kLog2Pi;
  }
}

template <bool Gaps, typename Real>
__device__ void add_distances(const Stage<Real>& stage, int n_columns,
                              Real (&distances)[kOwnComponents][kOwnRows]) {
  const int own = warp_index() * kOwnComponents;
  Real sums[kOwnComponents][kOwnRows] = {};
#pragma unroll 1
  for (int j = 0; j < n_columns; ++j) {
    const auto x = load_vector<kOwnRows>(stage.x[j] + lane_index() * kOwnRows);
    const auto high = load_vector<kOwnComponents>(stage.high[j] + own);
    const auto whitener = load_vector<kOwnComponents>(stage.whitener[j] + own);
    const auto bias = load_vector<kOwnComponents>(stage.bias[j] + own);
#pragma unroll
    for (int c = 0; c < kOwnComponents; ++c) {
#pragma unroll
      for (int u = 0; u < kOwnRows; ++u) {
        const Real y = (x[u] - high[c]) * whitener[c] + (sizeof(Real) == 4 ? bias[c] : 0);
        sums[c][u] += Gaps && isnan(x[u]) ? stage.missing[j][own + c] : y * y;
      }
    }
  }
#pragma unroll
  for (int c = 0; c < kOwnComponents; ++c) {
#pragma unroll
    for (int u = 0; u < kOwnRows; ++u) distances[c][u] += sums[c][u];
  }
}

template <typename Stored, typename Real, bool Gaps>
__global__ void __launch_bounds__(kThreads)
    weigh_diagonal(const Stored* __restrict__ x, const Member* members, double* parameters,
                   Real* tables, WindowPlan plan) {
  __shared__ __align__(16) Stage<Real> stage;
  const Window<Real> window(members, parameters, tables, plan);
  const Mixture& mixture = window.mixture;
  const int n_dims = mixture.n_dims;
  const Index own = window.group * kGroup + warp_index() * kOwnComponents;

  for (int first = window.split * kRows; first < window.n_rows; first += window.splits * kRows) {
    Real distances[kOwnComponents][kOwnRows] = {};
#pragma unroll 1
    for (int column = 0; column < n_dims; column += kColumns) {
      const int n_columns = min(n_dims - column, kColumns);
      __syncthreads();
      fill<Gaps>(stage, x + (window.first_row + first) * n_dims, window.n_rows - first, mixture,
                 window.group * kGroup, column, n_columns);
      __syncthreads();
      if (own < mixture.n_components) add_distances<Gaps>(stage, n_columns, distances);
    }
#pragma unroll
    for (int c = 0; c < kOwnComponents; ++c) {
      if (own + c >= mixture.n_components) break;
      Vector<Real, kOwnRows> out;
#pragma unroll
      for (int u = 0; u < kOwnRows; ++u)
        out[u] = log_joint(mixture.offset(own + c), distances[c][u]);
      store_vector(window.log_joints(own + c) + first + lane_index() * kOwnRows, out);
    }
  }
}
