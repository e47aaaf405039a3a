// Whitening on tensor cores, for full covariances of up to 16 * Tiles dimensions. A warp keeps one
// component in registers, and the warps of a block share the rows.

#pragma once

#include "common/copies.cuh"
#include "common/tensor_cores.cuh"
#include "mixture/window.cuh"

constexpr int kMostWarps = 8;
constexpr int kStep = 16;  // rows whitened at a time

// Two runs of rows in shared memory, so that one arrives while the other is in use.
template <int Tiles>
struct alignas(16) RowRuns {
  static constexpr int kRows = Tiles <= 2 ? 128 : 64;
  using Run = float[Tiles][kRows][16];  // padded with zeros
  Run runs[2];

  // Calls `visit(first row, run)` for each of the block's runs. The whole block calls this.
  template <typename Visit>
  __device__ void for_each(const float* x, const Window<float>& window, Visit visit) {
    const int n_dims = window.mixture.n_dims, stride = window.splits * kRows;
    const auto fetch = [&](int first, Run& run) {
      const float* source = x + (window.first_row + first) * n_dims;
      if (n_dims % 4 == 0) {
        start_copies<4>(source, window.n_rows - first, n_dims, run);
      } else {
        start_copies<1>(source, window.n_rows - first, n_dims, run);
      }
    };
#pragma unroll 1
    for (int next = window.split * kRows, side = 0, first = -1; first < window.n_rows; side ^= 1) {
      finish_copies();
      __syncthreads();
      if (next < window.n_rows) fetch(next, runs[side]);
      if (first >= 0) visit(first, runs[side ^ 1]);
      first = next;
      next += stride;
    }
  }

 private:
  template <int N>
  __device__ static void start_copies(const float* source, int n_rows, int n_dims, Run& run) {
#pragma unroll 1
    for (unsigned at = N * threadIdx.x; at < kRows * 16; at += N * blockDim.x) {
      const int row = at / 16;
#pragma unroll
      for (int tile = 0; tile < Tiles; ++tile) {
        const int column = 16 * tile + at % 16;
        const bool exists = row < n_rows && column < n_dims;
        start_copy<N>(&run[tile][row][at % 16], source + (exists ? row * n_dims + column : 0),
                      exists);
      }
    }
  }
};

// A power of two near a column's deviation. In such units x less the mean's high part is exact, and
// suits float16.
__device__ inline double unit_of(const Mixture& mixture, Index k, int column) {
  const double variance = mixture.covariance(k)[column * (mixture.n_dims + 1)];
  return power_of_two<double>(exponent_of(variance) >> 1);
}

// Whether the columns are so little correlated that moments may be summed first and whitened after,
// though that squares the growth of their errors. The whole warp calls this.
__device__ inline bool is_mild(const Mixture& mixture, Index k) {
  const int n = mixture.n_dims;
  bool amplifies = false;
  for (int i = lane_index(); i < n; i += kWarpSize)
    amplifies |= !(mixture.squared_amplification(k, i) <= kTrustedGrowth / 2);
  return !__any_sync(kAllLanes, amplifies);
}

// y = (x - the mean's high part) / unit, laid out as SplitWhitener's but for the order of the rows.
template <int Tiles>
struct Scaler {
  float scale[Tiles][2], shift[Tiles][2];

  __device__ Scaler(const Mixture& mixture, Index k) {
#pragma unroll
    for (int at = 0; at < 2 * Tiles; ++at) {
      const int column = min(8 * at + lane_row(), int(mixture.n_dims) - 1);
      const double mean = mixture.mean(k)[column];
      const double inverse =
          8 * at + lane_row() < mixture.n_dims ? 1 / unit_of(mixture, k, column) : 0;
      scale[at / 2][at % 2] = float(inverse);
      shift[at / 2][at % 2] = -float(mean) * float(inverse);
    }
  }

  // The place among 16 rows of the lane's row e.
  __device__ static int row(int e) { return lane_column() + 4 * e; }

  __device__ void whiten(const typename RowRuns<Tiles>::Run& run, int first,
                         float (&y)[Tiles][2][4]) const {
    const float* own = &run[0][first + row(0)][lane_row()];
#pragma unroll
    for (int at = 0; at < 8 * Tiles; ++at) {
      const int i = at / 8, half = at / 4 % 2, e = at % 4;
      const float x = own[(i * RowRuns<Tiles>::kRows + 4 * e) * 16 + 8 * half];
      y[i][e / 2][2 * half + e % 2] = x * scale[i][half] + shift[i][half];
    }
  }
};

// y = W' (x * scale + shift) + bias, where the scales are the inverse units.
template <int Tiles>
struct SplitWhitener {
  Vector<float, 4> scale[Tiles], shift[Tiles];
  float bias[Tiles][2];
  Split<4> matrix[triangle_index(Tiles, 0)];

  // The whole warp calls this.
  __device__ SplitWhitener(const Mixture& mixture, Index k) {
    const int n = mixture.n_dims;
    const double *mean = mixture.mean(k), *whitener = mixture.whitener(k);
#pragma unroll
    for (int i = 0; i < Tiles; ++i) bias[i][0] = bias[i][1] = 0;
#pragma unroll
    for (int j = 0; j < Tiles; ++j) {
      const int first = 16 * j + 4 * lane_column();
      double unit[4];
      float low[4];
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int column = min(first + e, n - 1);
        const double own = unit_of(mixture, k, column);
        const double inverse = power_of_two<double>(-exponent_of(own));
        unit[e] = first + e < n ? own : 0;
        scale[j][e] = first + e < n ? float(inverse) : 0;
        shift[j][e] = -float(mean[column]) * scale[j][e];
        low[e] = float((float(mean[column]) - mean[column]) * inverse);
      }
#pragma unroll
      for (int i = j; i < Tiles; ++i) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int row = 16 * i + 8 * half + lane_row();
          Vector<float, 4> run;
#pragma unroll
          for (int e = 0; e < 4; ++e) {
            run[e] = row < n && first + e < n ? float(whitener[row * n + first + e] * unit[e]) : 0;
            bias[i][half] += run[e] * low[e];
          }
          matrix[triangle_index(i, j)].set_run(run, half);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * Tiles; ++i)
      bias[i / 2][i % 2] = warp_reduce<4>(bias[i / 2][i % 2], Sum());
  }

  __device__ static int row(int e) { return 4 * lane_column() + e; }

  // y[i][p][2 * half + e] is entry 16 i + 8 half + g of row first + 4 t + 2 p + e.
  __device__ void whiten(const typename RowRuns<Tiles>::Run& run, int first,
                         float (&y)[Tiles][2][4]) const {
#pragma unroll
    for (int j = 0; j < Tiles; ++j) {
#pragma unroll
      for (int p = 0; p < 2; ++p) {
        auto x = load_vector<4>(&run[j][first + paired_column(p)][4 * lane_column()]);
#pragma unroll
        for (int e = 0; e < 4; ++e) x[e] = x[e] * scale[j][e] + shift[j][e];
        Split<2> difference;
        difference.set_run(x);
#pragma unroll
        for (int i = j; i < Tiles; ++i) {
#pragma unroll
          for (int e = 0; e < 4 && j == 0; ++e) y[i][p][e] = bias[i][e / 2];
          multiply_add(y[i][p], matrix[triangle_index(i, j)], difference);
        }
      }
    }
  }
};
