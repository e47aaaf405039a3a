// Moments for diagonal covariances, on tensor cores. See window.cuh.
//
// Launch: kThreads threads for kGroup components and 64 columns. The groups run over the columns
// first. Dynamic shared memory holds a Shares for each warp.

#include "common/copies.cuh"
#include "common/workspace.cuh"
#include "mixture/split_diagonal.cuh"

constexpr int kRows = 32, kColumns = 4 * kTiles;
constexpr float kShareLift = 32768;  // Shares are at most 1.

// Two columns of eight rows, a lane's part of one stage. They are fetched a stage ahead.
struct Piece {
  Vector<float, 4> runs[2][2];

  __device__ void fetch(const float* __restrict__ x, int n_rows, int n_dims, int column) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int c = i / 8, step = i / 4 % 2, row = 16 * step + 4 * lane_column() + i % 4;
      runs[c][step][i % 4] = x[min(row, n_rows - 1) * n_dims + min(column + 8 * c, n_dims - 1)];
    }
  }

  // Each even tile holds z for 8 columns, and the next tile their squares.
  __device__ void publish(Features& features, const Standardiser (&standardise)[2]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int c = i / 2, step = i % 2, tile = 4 * warp_index() + 2 * c;
#pragma unroll
      for (int e = 0; e < 4; ++e) runs[c][step][e] = standardise[c](runs[c][step][e]);
      store_features(runs[c][step], features[tile][step][lane_index()],
                     features[tile + 1][step][lane_index()]);
    }
  }
};

// A warp's part of the table for one stage, which is copied a stage ahead.
struct alignas(16) Shares {
  float log_joints[4][2][kWarpSize][4];  // by run of 8 components, and step
  float peaks[kRows], scales[kRows];

  // `table` starts at the stage's first row. The whole warp calls this and `take`.
  __device__ void fetch(const float* table, unsigned width, int own, int n_components) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const unsigned k = min(own + i / 2 * 8 + lane_row(), n_components - 1);
      start_copy<4>(log_joints[i / 2][i % 2][lane_index()],
                    table + (k * width + 4 * lane_column()) + i % 2 * 16, true);
    }
    const unsigned part = lane_index() / 8, row = lane_index() % 8 * 4;
    if (part < 2)
      start_copy<4>((part ? scales : peaks) + row, table + ((n_components + part) * width + row),
                    true);
  }

  __device__ void take(Coefficients& a, float (&counts)[4]) const {
    finish_copies();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const auto peak = load_vector<4>(peaks + 16 * step + 4 * lane_column());
      const auto scale = load_vector<4>(scales + 16 * step + 4 * lane_column());
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        auto run = load_vector<4>(log_joints[i][step][lane_index()]);
#pragma unroll
        for (int e = 0; e < 4; ++e) run[e] = kShareLift * scale[e] * fast_exp(run[e] - peak[e]);
        counts[i] += (run[0] + run[1]) + (run[2] + run[3]);
        a[i / 2][step].set_run(run, i % 2);
      }
    }
    __syncwarp();
  }
};

// Adds one component's moments, given its lifted sums: of 1, and of z and z^2 for 16 columns.
__device__ __noinline__ void add_moments(double* moments, const Mixture& mixture, int k,
                                         int first_column, double count, const float (&sums)[32]) {
  constexpr double kUnlift = 1 / kShareLift;
  if (first_column == 0 && lane_column() == 0) moments[0] += count * kUnlift;
#pragma unroll 2
  for (int at = 0; at < 16; ++at) {
    const int j = first_column + at / 2 * 8 + 2 * lane_column() + at % 2;
    if (j >= mixture.n_dims) break;
    // y = z * ratio + bias
    const double whitener = mixture.whitener(k)[j];
    const double ratio = whitener * power_of_two<double>(-exponent_of(mixture.scale()[j]));
    const double bias = (mixture.centre()[j] - mixture.mean(k)[j]) * whitener;
    const double linear = ratio * sums[at], first = linear + bias * count;
    const double second = ratio * ratio * sums[16 + at] + bias * (linear + first);
    const double before[2] = {moments[1 + j], moments[1 + mixture.n_dims + j]};
    moments[1 + j] = before[0] + first * kUnlift;
    moments[1 + mixture.n_dims + j] = before[1] + second * kUnlift;
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    moments_diagonal_split(const float* __restrict__ x, const Member* members, double* parameters,
                           float* tables, WindowPlan plan, double* partials) {
  __shared__ Features features[2];
  const Window<float> window(members, parameters, tables, plan);
  if (!window.needs_moments(kRows)) return;
  const Mixture& mixture = window.mixture;
  const int n_components = mixture.n_components, n_dims = mixture.n_dims;
  const int across = ceil_div(n_dims, kColumns), first_column = window.group % across * kColumns;
  const int own = window.group / across * kGroup + warp_index() * kOwnComponents;
  const int n_tiles = 2 * ceil_div(n_dims - first_column, 8);
  const int column = first_column + 16 * warp_index() + lane_row();
  const Standardiser standardise[2] = {Standardiser::of(mixture, column),
                                       Standardiser::of(mixture, column + 8)};
  Shares& shares = dynamic_shared<Shares>()[warp_index()];
  Piece piece;
  const auto fetch = [&](int first) {
    shares.fetch(window.table + first, window.width, own, n_components);
    piece.fetch(x + (window.first_row + first) * n_dims, window.n_rows - first, n_dims, column);
  };
  fetch(window.split * kRows);

  float sums[2][kTiles][4] = {}, counts[4] = {};
  const int stride = window.splits * kRows;
#pragma unroll 1
  for (int first = window.split * kRows, side = 0; first < window.n_rows;
       first += stride, side ^= 1) {
    Coefficients a;
    piece.publish(features[side], standardise);
    shares.take(a, counts);
    if (first + stride < window.n_rows) fetch(first + stride);
    __syncthreads();
    if (own < n_components) multiply_stage(a, features[side], n_tiles, sums);
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int k = own + 8 * i + lane_row();
    const double count = warp_reduce<4>(double(counts[i]), Sum());
    float own_sums[32];
#pragma unroll
    for (int at = 0; at < 32; ++at)
      own_sums[at] = sums[i / 2][at % 16 / 2 * 2 + at / 16][i % 2 * 2 + at % 2];
    if (k < n_components)
      add_moments(window.moments(partials, k), Mixture(mixture), k, first_column, count, own_sums);
  }
}
