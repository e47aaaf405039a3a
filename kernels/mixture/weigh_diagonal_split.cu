// Log joint densities under diagonal covariances, on tensor cores. See window.cuh.
//
// Launch: kThreads threads for kGroup components and runs of 128 rows.

#include "mixture/split_diagonal.cuh"

constexpr int kRows = 8 * kTiles, kOwnTiles = kTiles / kWarps;

// Each warp turns a quarter of the rows into features, for the stage that starts at `column`.
__device__ void fill(Features& features, const float* __restrict__ x, int n_rows,
                     const Mixture& mixture, int column) {
  const int n_dims = mixture.n_dims;
  column += 4 * lane_column();
  Vector<float, 4> runs[kOwnTiles];
#pragma unroll
  for (int i = 0; i < kOwnTiles; ++i) {
    const int row = (warp_index() * kOwnTiles + i) / 2 * 16 + paired_column(i % 2);
    const float* source = x + min(row, n_rows - 1) * n_dims;
    if (n_dims % 4 == 0) {
      runs[i] = load_vector<4>(source + min(column, n_dims - 4));
    } else {
#pragma unroll
      for (int e = 0; e < 4; ++e) runs[i][e] = source[min(column + e, n_dims - 1)];
    }
  }
  Standardiser standardise[4];
#pragma unroll
  for (int e = 0; e < 4; ++e) standardise[e].load(mixture, column + e);
#pragma unroll
  for (int i = 0; i < kOwnTiles; ++i) {
#pragma unroll
    for (int e = 0; e < 4; ++e) runs[i][e] = standardise[e](runs[i][e]);
    auto& tile = features[warp_index() * kOwnTiles + i];
    store_features(runs[i], tile[0][lane_index()], tile[1][lane_index()]);
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    weigh_diagonal_split(const float* __restrict__ x, const Member* members, double* parameters,
                         float* tables, Plan plan,
                         const Split<4>* __restrict__ coefficients,  // from tabulate_diagonal
                         const float* __restrict__ constants) {
  __shared__ Features features[2];
  const Window<float> window(members, parameters, tables, plan);
  const int n_components = plan.layout.n_components, n_dims = plan.layout.n_dims;
  const int stages = ceil_div(n_dims, kStageColumns);
  const int own = window.group * kGroup + warp_index() * kOwnComponents;
  const bool works = own < n_components;
  const Index padded = window.position * ceil_div(n_components, kOwnComponents) * kOwnComponents;
  constants += padded + own;
  coefficients += (padded + (works ? own : 0)) / 16 * stages * 2 * kWarpSize + lane_index();

  int side = 0;
#pragma unroll 1
  for (int first = window.split * kRows; first < window.n_rows; first += window.splits * kRows) {
    float sums[2][kTiles][4] = {};
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, side ^= 1) {
      Coefficients a;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[i / 2][i % 2] = coefficients[((i / 2 * stages + stage) * 2 + i % 2) * kWarpSize];
      }
      fill(features[side], x + (window.first_row + first) * n_dims, window.n_rows - first,
           window.mixture, stage * kStageColumns);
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
