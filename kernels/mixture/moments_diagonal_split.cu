// Moments for diagonal covariances, on tensor cores. See window.cuh.
//
// Launch: kThreads threads for kGroup components and 64 columns. The groups run over the columns
// first.

#include "mixture/split_diagonal.cuh"

constexpr int kRows = 32, kColumns = 4 * kTiles;
constexpr float kShareLift = 32768;  // Shares are at most 1.

// A warp turns two runs of 8 columns into features: tile 2 c holds z, and tile 2 c + 1 its square.
__device__ void fill(Features& features, const float* __restrict__ x, int n_rows, int n_dims,
                     int column, const Standardiser (&standardise)[2]) {
  Vector<float, 4> runs[2][2];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const int c = i / 8, step = i / 4 % 2, row = 16 * step + 4 * lane_column() + i % 4;
    runs[c][step][i % 4] = x[min(row, n_rows - 1) * n_dims + min(column + 8 * c, n_dims - 1)];
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int c = i / 2, step = i % 2, tile = 4 * warp_index() + 2 * c;
#pragma unroll
    for (int e = 0; e < 4; ++e) runs[c][step][e] = standardise[c](runs[c][step][e]);
    store_features(runs[c][step], features[tile][step][lane_index()],
                   features[tile + 1][step][lane_index()]);
  }
}

// Adds one column's moments of y = z * ratio + bias, given the lifted sums of 1, z and z^2.
__device__ __noinline__ void add_column(double* moments, Index n_dims, double whitener, double away,
                                        double scale, double count, double first, double second) {
  const double ratio = whitener * power_of_two<double>(-exponent_of(scale)), bias = away * whitener;
  const double sum = ratio * first + bias * count;
  moments[0] += sum * (1 / kShareLift);
  moments[n_dims] += (ratio * ratio * second + bias * (ratio * first + sum)) * (1 / kShareLift);
}

__global__ void __launch_bounds__(kThreads, 2)
    moments_diagonal_split(const float* __restrict__ x, const Member* members, double* parameters,
                           float* tables, Plan plan, double* partials) {
  __shared__ Features features[2];
  const Window<float> window(members, parameters, tables, plan);
  if (!window.needs_moments(kRows)) return;
  const Mixture& mixture = window.mixture;
  const int n_components = mixture.n_components, n_dims = mixture.n_dims;
  const int across = ceil_div(n_dims, kColumns), first_column = window.group % across * kColumns;
  const int own = window.group / across * kGroup + warp_index() * kOwnComponents;
  const int n_tiles = 2 * ceil_div(n_dims - first_column, 8);
  const int column = first_column + 16 * warp_index() + lane_row();
  Standardiser standardise[2];
  standardise[0].load(mixture, column);
  standardise[1].load(mixture, column + 8);

  float sums[2][kTiles][4] = {}, counts[4] = {};
  int side = 0;
#pragma unroll 1
  for (int first = window.split * kRows; first < window.n_rows;
       first += window.splits * kRows, side ^= 1) {
    const int row = first + 4 * lane_column();
    Vector<float, 4> runs[4][2];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int k = min(own + i / 2 * 8 + lane_row(), n_components - 1);
      runs[i / 2][i % 2] = load_vector<4>(window.log_joints(k) + row + i % 2 * 16);
    }
    fill(features[side], x + (window.first_row + first) * n_dims, window.n_rows - first, n_dims,
         column, standardise);
    Coefficients a;
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const auto peaks = load_vector<4>(window.peaks() + row + 16 * step);
      const auto scales = load_vector<4>(window.scales() + row + 16 * step);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Vector<float, 4>& run = runs[i][step];
#pragma unroll
        for (int e = 0; e < 4; ++e) run[e] = window.share(run[e], peaks[e], kShareLift * scales[e]);
        counts[i] += (run[0] + run[1]) + (run[2] + run[3]);
        a[i / 2][step].set_run(run, i % 2);
      }
    }
    __syncthreads();
    if (own < n_components) multiply_stage(a, features[side], n_tiles, sums);
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int k = own + 8 * i + lane_row();
    const double count = warp_reduce<4>(double(counts[i]), Sum());
    if (k >= n_components) continue;
    double* moments = window.moments(partials, k);
    if (first_column == 0 && lane_column() == 0) moments[0] += count * (1 / kShareLift);
#pragma unroll
    for (int at = 0; at < kTiles; ++at) {
      const int tile = at / 2 * 2, e = i % 2 * 2 + at % 2;
      const int j = first_column + 4 * tile + 2 * lane_column() + at % 2;
      if (j >= n_dims) continue;
      add_column(moments + 1 + j, n_dims, mixture.whitener(k)[j],
                 mixture.centre()[j] - mixture.mean(k)[j], mixture.scale()[j], count,
                 sums[i / 2][tile][e], sums[i / 2][tile + 1][e]);
    }
  }
}
