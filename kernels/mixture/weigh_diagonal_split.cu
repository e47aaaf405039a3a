// Log joint densities under diagonal covariances, on tensor cores. See window.cuh.
//
// Launch: kThreads threads for kGroup components and runs of 128 rows.

#include "mixture/split_diagonal.cuh"

constexpr int kMostColumns = 1024;
constexpr int kRows = 8 * kTiles, kOwnTiles = kTiles / kWarps;

// Four columns of four rows, a lane's part of one stage. They are fetched a stage ahead.
struct Piece {
  Vector<float, 4> runs[kOwnTiles];

  __device__ void fetch(const float* __restrict__ x, int n_rows, int n_dims, int stage) {
    const int column = stage * kStageColumns + 4 * lane_column();
    int starts[kOwnTiles];
#pragma unroll
    for (int i = 0; i < kOwnTiles; ++i) {
      const int row = (warp_index() * kOwnTiles + i) / 2 * 16 + paired_column(i % 2);
      starts[i] = min(row, n_rows - 1) * n_dims;
    }
    if (n_dims % 4 == 0) {
#pragma unroll
      for (int i = 0; i < kOwnTiles; ++i)
        runs[i] = load_vector<4>(x + (starts[i] + min(column, n_dims - 4)));
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kOwnTiles; ++i)
        runs[i / 4][i % 4] = x[starts[i / 4] + min(column + i % 4, n_dims - 1)];
    }
  }

  __device__ void publish(Features& features, const Standardiser* columns) {
    const Vector<Standardiser, 4> standardise = load_vector<4>(columns + 4 * lane_column());
#pragma unroll
    for (int i = 0; i < kOwnTiles; ++i) {
#pragma unroll
      for (int e = 0; e < 4; ++e) runs[i][e] = standardise[e](runs[i][e]);
      auto& tile = features[warp_index() * kOwnTiles + i];
      store_features(runs[i], tile[0][lane_index()], tile[1][lane_index()]);
    }
  }
};

__global__ void __launch_bounds__(kThreads, 2)
    weigh_diagonal_split(const float* __restrict__ x, const Member* members, double* parameters,
                         float* tables, WindowPlan plan,
                         const Split<4>* __restrict__ coefficients,  // from tabulate_diagonal
                         const float* __restrict__ constants) {
  __shared__ Features features[2];
  __shared__ __align__(16) Standardiser columns[kMostColumns];
  const Window<float> window(members, parameters, tables, plan);
  const int n_components = plan.layout.n_components, n_dims = plan.layout.n_dims;
  const int stages = ceil_div(n_dims, kStageColumns);
  const int own = window.group * kGroup + warp_index() * kOwnComponents;
  const bool works = own < n_components;
  const Index padded = window.position * ceil_div(n_components, kOwnComponents) * kOwnComponents;
  constants += padded + own;
  coefficients += (padded + (works ? own : 0)) / 16 * stages * 2 * kWarpSize + lane_index();

  if (window.split * kRows >= window.n_rows) return;
  for (int j = threadIdx.x; j < stages * kStageColumns; j += kThreads) {
    columns[j] = Standardiser::of(window.mixture, j);
  }
  __syncthreads();

  const int stride = window.splits * kRows;
  Piece piece;
  const auto fetch = [&](int first, int stage) {
    piece.fetch(x + (window.first_row + first) * n_dims, window.n_rows - first, n_dims, stage);
  };
  fetch(window.split * kRows, 0);
  int side = 0;
#pragma unroll 1
  for (int first = window.split * kRows; first < window.n_rows; first += stride) {
    float sums[2][kTiles][4] = {};
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, side ^= 1) {
      Coefficients a;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[i / 2][i % 2] = coefficients[((i / 2 * stages + stage) * 2 + i % 2) * kWarpSize];
      }
      piece.publish(features[side], columns + stage * kStageColumns);
      const bool ends = stage + 1 == stages;
      fetch(ends && first + stride < window.n_rows ? first + stride : first, ends ? 0 : stage + 1);
      __syncthreads();
      if (works) multiply_stage(a, features[side], kTiles, sums);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int k = 8 * i + lane_row();
      if (own + k >= n_components) break;
      const float constant = constants[k];
#pragma unroll
      for (int tile = 0; tile < kTiles; tile += 2) {
        Vector<float, 4> out;
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          out[e] = sums[i / 2][tile + e / 2][i % 2 * 2 + e % 2] * (1 / kCoefficientLift) + constant;
        }
        store_vector(window.log_joints(own + k) + first + 8 * tile + 4 * lane_column(), out);
      }
    }
  }
}
