// Log joint densities under full covariances of many columns, on float64 tensor cores. See
// window.cuh.
//
// Launch: 128 threads for runs of 128 rows. A block takes every `groups`-th component.

#include "common/tensor_cores64.cuh"
#include "mixture/window_rows.cuh"

constexpr int kThreads = 128, kRows = 128;
constexpr int kPanel = 32;  // entries of y at a time, and columns of x

// Rows of up to 32 columns, as four steps of 8. The spare row spreads the steps over the banks.
template <int Rows>
struct alignas(16) Panel {
  double steps[4][Rows + 1][8];

  // From a matrix whose rows are `stride` apart. Rows and columns that do not exist read as zero.
  template <typename T>
  __device__ void fill(const T* __restrict__ source, int stride, int n_rows, int n_columns) {
    constexpr int kDown = kThreads / kPanel, kAtOnce = 8;
    const int j = lane_index();
    if (j / 8 * 8 >= n_columns) return;
    source += min(j, n_columns - 1);
#pragma unroll 2
    for (int top = warp_index(); top < Rows; top += kAtOnce * kDown) {
      T values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        values[i] = source[min(top + i * kDown, n_rows - 1) * stride];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int row = top + i * kDown;
        steps[j / 8][row][j % 8] = row < n_rows && j < n_columns ? values[i] : 0;
      }
    }
  }

  // This lane's two places in row `first` + lane_row().
  __device__ Vector<double, 2> pair(int step, int first) const {
    return load_vector<2>(&steps[step][first + lane_row()][2 * lane_column()]);
  }
};

struct Stage {
  Panel<kRows> x;
  Panel<kPanel> whitener;
  __align__(16) double mean[kPanel];

  // y += W (x - mean) for this warp's 32 rows. On the diagonal, W is a triangle.
  __device__ void whiten(double (&y)[2][4][4], int n_entries, bool on_diagonal) const {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      if (on_diagonal && 8 * step >= n_entries) break;
      const Vector<double, 2> centre = load_vector<2>(mean + 8 * step + 2 * lane_column());
      double a[2][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Vector<double, 2> own = x.pair(step, kWarpSize * warp_index() + 8 * i);
        a[i / 2][i % 2] = own[0] - centre[0];
        a[i / 2][i % 2 + 2] = own[1] - centre[1];
      }
#pragma unroll
      for (int tile = 0; tile < 4; ++tile) {
        if (8 * tile >= n_entries || (on_diagonal && tile < step)) continue;
        const Vector<double, 2> b = whitener.pair(step, 8 * tile);
        mma(y[0][tile], a[0], b.values);
        mma(y[1][tile], a[1], b.values);
      }
    }
  }
};

template <typename Stored, bool Completed>
__global__ void __launch_bounds__(kThreads, 3)
    weigh_full_exact(const Stored* __restrict__ x, const Member* members, double* parameters,
                     double* tables, WindowPlan plan) {
  __shared__ Stage stage;
  const Window<double> window(members, parameters, tables, plan);
  const Mixture& mixture = window.mixture;
  const int n = mixture.n_dims;

  for (int first = window.split * kRows; first < window.n_rows; first += window.splits * kRows) {
#pragma unroll 1
    for (Index k = window.group; k < mixture.n_components; k += plan.groups) {
      const WindowRows<Stored, Completed> rows(x, window, k);
      double distances[4] = {};
#pragma unroll 1
      for (int top = 0; top < n; top += kPanel) {
        double y[2][4][4] = {};
#pragma unroll 1
        for (int left = 0; left <= top; left += kPanel) {
          const int j = left + threadIdx.x;
          const double mean = j < n ? rows.centre(j) : 0;
          __syncthreads();
          stage.x.fill(rows.row(first) + left, rows.stride, window.n_rows - first, n - left);
          stage.whitener.fill(mixture.whitener(k) + top * n + left, n, n - top, n - left);
          if (threadIdx.x < kPanel) stage.mean[threadIdx.x] = mean;
          __syncthreads();
          stage.whiten(y, n - top, left == top);
        }
#pragma unroll
        for (int tile = 0; tile < 4; ++tile) {
          if (top + 8 * tile >= n) break;
#pragma unroll
          for (int i = 0; i < 8; ++i) distances[i / 2] += square(y[i / 4][tile][i % 4]);
        }
      }
      const int row = first + kWarpSize * warp_index() + 8 * lane_column() + lane_row();
      window.log_joints(k)[row] =
          log_joint(mixture.offset(k) + rows.correction(min(row, window.n_rows - 1)),
                    warp_transposed_sum<4, 1, 4>(distances));
    }
  }
}
