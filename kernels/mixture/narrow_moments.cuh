// A warp's moments of x - mean for one component, on float64 tensor cores.

#pragma once

#include "common/tensor_cores64.cuh"
#include "mixture/records.cuh"

// A lane's columns are 8 i + lane_row(). The whole warp calls these.
template <int Dims>
struct Moments {
  static constexpr int kPanels = ceil_div(Dims, 16) * 2;
  // Of eight rows, a lane has two: usually those numbered lane_column() and 4 + lane_column().
  using Rows = double[kPanels][2];
  double second[kPanels / 2][kPanels][4] = {}, first[kPanels] = {}, count = 0;

  // Each lane gives the share of one of 32 rows, of which these begin at `top`. Rows of the gaps'
  // covariance are not `Observed`, and have no shares.
  template <bool Observed>
  __device__ __forceinline__ void add(const Rows& away, int top, double own_share) {
    double shares[2];
#pragma unroll
    for (int s = 0; s < 2; ++s)
      shares[s] = Observed ? __shfl_sync(kAllLanes, own_share, top + 4 * s + lane_column()) : 1;
    add<Observed>(away, shares);
  }

  // With the shares of the lane's own rows.
  template <bool FirstToo>
  __device__ __forceinline__ void add(const Rows& away, const double (&shares)[2]) {
    double a[kPanels / 2][4];
#pragma unroll
    for (int s = 0; s < 2; ++s) {
#pragma unroll
      for (int i = 0; i < kPanels; ++i) {
        a[i / 2][2 * s + i % 2] = 8 * i < Dims ? shares[s] * away[i][s] : 0;
        if (FirstToo && 8 * i < Dims) first[i] += a[i / 2][2 * s + i % 2];
      }
    }
#pragma unroll
    for (int m = 0; m < kPanels / 2; ++m) {
#pragma unroll
      for (int i = 0; i <= 2 * m + 1; ++i) {
        if (8 * i < Dims) mma(second[m][i], a[m], away[i]);
      }
    }
  }

  __device__ void flush(double* moments) {
    count = warp_reduce(count, Sum());
    if (lane_index() == 0) moments[0] += count;
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      const int row = 8 * i + lane_row();
      const double sum = warp_reduce<4>(first[i], Sum());
      if (row >= Dims) continue;
      double* out = moments + triangle_index(row + 1, 0);
      if (lane_column() == 0) out[0] += sum;
#pragma unroll
      for (int j = 0; j < 2 * (i + 1); ++j) {
        const int column = j / 2 * 8 + 2 * lane_column() + j % 2;
        if (column <= row) out[1 + column] += second[i / 2][j / 2][i % 2 * 2 + j % 2];
      }
    }
  }
};
