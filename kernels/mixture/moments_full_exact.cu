// Moments for full covariances of many columns, on float64 tensor cores. See window.cuh.
//
// Float64 has digits to spare, so these are the moments of x - mean, not whitened.
//
// Launch: four warps, each on its own. A warp takes one 32 x 32 patch of one component's triangle,
// and the groups run over the components first.

#include "common/tensor_cores64.cuh"
#include "mixture/window_rows.cuh"

constexpr int kWarps = 4, kPatch = 32;

// This lane's four columns of a patch's side: first + 8 i + lane_row().
struct Side {
  int columns[4];
  double means[4];

  template <typename Rows>
  __device__ Side(const Rows& x, int first, int n_dims) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      columns[i] = min(first + 8 * i + lane_row(), n_dims - 1);
      means[i] = x.centre(columns[i]);
    }
  }

  template <typename Stored>
  __device__ void centre(const Stored* const (&rows)[2], double (&out)[4][2]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) out[i / 2][i % 2] = rows[i % 2][columns[i / 2]] - means[i / 2];
  }
};

// The whole warp calls this. On the diagonal it also takes the count and the first moments.
template <bool OnDiagonal, typename Stored, bool Completed>
__device__ void add_patch(const WindowRows<Stored, Completed>& x, const Window<double>& window,
                          Index k, int top, int left, double* moments) {
  const int n = window.mixture.n_dims;
  const Side down(x, top, n), across(x, left, n);
  double second[2][4][4] = {}, first[4] = {}, count = 0;
#pragma unroll 1
  for (int start = window.split * kWarpSize; start < window.n_rows;
       start += window.splits * kWarpSize) {
    const double own_share = window.share(k, start + lane_index());
    count += own_share;
    if (!__any_sync(kAllLanes, own_share > kNegligibleShare)) continue;
#pragma unroll 2
    for (int step = lane_column(); step < kWarpSize; step += 8) {
      const Stored* const rows[2] = {x.row(min(start + step, window.n_rows - 1)),
                                     x.row(min(start + step + 4, window.n_rows - 1))};
      double a[2][4], b[4][2];
      down.centre(rows, b);
#pragma unroll
      for (int s = 0; s < 2; ++s) {
        const double share = __shfl_sync(kAllLanes, own_share, step + 4 * s);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          a[i / 2][2 * s + i % 2] = share * b[i][s];
          if (OnDiagonal) first[i] += share * b[i][s];
        }
      }
      if (!OnDiagonal) across.centre(rows, b);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int m = i / 4, tile = i % 4;
        if (top + 16 * m >= n || (OnDiagonal && tile > 2 * m + 1)) continue;
        mma(second[m][tile], a[m], b[tile]);
      }
    }
  }

  count = warp_reduce(count, Sum());
  if (top == 0 && lane_index() == 0) moments[0] += count;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = top + 8 * i + lane_row();
    const double sum = warp_reduce<4>(first[i], Sum());
    if (row >= n) continue;
    double* out = moments + triangle_index(row + 1, 0);
    if (OnDiagonal && lane_column() == 0) out[0] += sum;
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int column = left + j / 2 * 8 + 2 * lane_column() + j % 2;
      if (column <= row) out[1 + column] += second[i / 2][j / 2][i % 2 * 2 + j % 2];
    }
  }
}

template <typename Stored, bool Completed>
__global__ void __launch_bounds__(kWarps* kWarpSize, 3)
    moments_full_exact(const Stored* __restrict__ x, const Member* members, double* parameters,
                       double* tables, WindowPlan plan, double* partials, Index n_partials) {
  const Window<double> window(members, parameters, tables, plan);
  if (!window.needs_moments(kWarpSize)) return;
  const Index task = Index(window.group) * kWarps + warp_index(),
              k = task % plan.layout.n_components;
  int top = 0, left = task / plan.layout.n_components * kPatch;
  while (left > top) {
    top += kPatch;
    left -= top;
  }
  if (top >= plan.layout.n_dims) return;
  const WindowRows<Stored, Completed> rows(x, window, k);
  double* moments = window.moments(partials, k, n_partials);
  if (left == top) {
    add_patch<true>(rows, window, k, top, left, moments);
  } else {
    add_patch<false>(rows, window, k, top, left, moments);
  }
}
