// Moments for diagonal covariances, on tensor cores. See window.cuh.
//
// Launch: kThreads threads for kGroup components and 64 columns. The groups run over the columns
// first.

#include "mixture/split_diagonal.cuh"

constexpr int kRows = 32, kColumns = 4 * kGroupTiles;
constexpr float kShareLift = 32768;  // Shares are at most 1.

// One column of eight rows, a lane's part of one stage.
struct Piece {
  Vector<float, 4> runs[2];

  // Rows past the last repeat it.
  __device__ void fetch(const float* __restrict__ column, int n_rows, int n_dims) {
    const unsigned step = n_dims, first = 4 * lane_column() * step,
                   last = (min(n_rows, kRows) - 1) * step;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      runs[i / 4][i % 4] = column[min(first + (i / 4 * 16 + i % 4) * step, last)];
  }

  // Each even tile holds z for 8 columns, and the next tile their squares.
  __device__ void publish(Features& features, Standardiser standardise) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
#pragma unroll
      for (int e = 0; e < 4; ++e) runs[step][e] = standardise(runs[step][e]);
      features[step].set(2 * warp_index(), split(runs[step]));
      features[step].set(2 * warp_index() + 1, split(squares(runs[step])));
    }
  }
};

// A lane's part of the table for one stage: eight rows under two components.
struct Shares {
  Vector<float, 4> log_joints[2][2], peaks[2], scales[2];  // by step

  // The pointers are to the lane's first row.
  __device__ void fetch(const float* const (&of_components)[2], const float* of_peaks, int width,
                        unsigned first) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const Index row = Index(first) + 16 * step;
      for (int half = 0; half < 2; ++half)
        log_joints[step][half] = load_vector<4>(of_components[half] + row);
      peaks[step] = load_vector<4>(of_peaks + row),
      scales[step] = load_vector<4>(of_peaks + width + row);
    }
  }

  __device__ void take(Split<4> (&a)[2], float (&counts)[2]) const {
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      const int step = at / 2, half = at % 2;
      auto run = log_joints[step][half];
#pragma unroll
      for (int e = 0; e < 4; ++e)
        run[e] = kShareLift * scales[step][e] * fast_exp(run[e] - peaks[step][e]);
      counts[half] += (run[0] + run[1]) + (run[2] + run[3]);
      a[step].set_run(run, half);
    }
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

__global__ void __launch_bounds__(kThreads, 1)
    moments_diagonal_split(const float* __restrict__ x, const Member* members, double* parameters,
                           float* tables, WindowPlan plan, double* partials) {
  __shared__ Features features[2];
  const Window<float> window(members, parameters, tables, plan);
  if (!window.needs_moments(kRows)) return;
  const Mixture& mixture = window.mixture;
  const int n_components = mixture.n_components, n_dims = mixture.n_dims;
  const int across = ceil_div(n_dims, kColumns), first_column = window.group % across * kColumns;
  const int own = window.group / across * kGroup + 16 * warp_index();
  const int n_tiles = 2 * ceil_div(n_dims - first_column, 8), stride = window.splits * kRows;
  const int column = first_column + 8 * warp_index() + lane_row();
  const Standardiser standardise = Standardiser::of(mixture, column);
  const auto in_table = [&](int k) { return window.log_joints(k) + 4 * lane_column(); };
  const float* const of_components[2] = {in_table(min(own + lane_row(), n_components - 1)),
                                         in_table(min(own + 8 + lane_row(), n_components - 1))};
  x += window.first_row * n_dims + min(column, n_dims - 1);

  // While one stage is multiplied, the next is set out and the one after it is fetched.
  Piece piece;
  Shares shares;
  Split<4> coming[2];
  float counts[2] = {};
  const auto fetch = [&](int first) {
    piece.fetch(x + Index(first) * n_dims, window.n_rows - first, n_dims);
    shares.fetch(of_components, in_table(n_components), window.width, first);
  };
  const auto set_out = [&](int first, Features& own_features) {
    if (first >= window.n_rows) return;
    piece.publish(own_features, standardise), shares.take(coming, counts);
    release_operands();
    fetch(first + stride < window.n_rows ? first + stride : first);
  };
  fetch(window.split * kRows), set_out(window.split * kRows, features[0]);
  GroupSums sums = {};
#pragma unroll 1
  for (int first = window.split * kRows, side = 0; first < window.n_rows;
       first += stride, side ^= 1) {
    const Split<4> a[2] = {coming[0], coming[1]};
    take_turn([&] { group_multiply_add(sums, a, features[side], n_tiles, own < n_components); },
              [&] { set_out(first + stride, features[side ^ 1]); });
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int k = own + 8 * half + lane_row();
    const double count = warp_reduce<4>(double(counts[half]), Sum());
    float own_sums[32];
#pragma unroll
    for (int at = 0; at < 32; ++at)
      own_sums[at] = sums[at % 16 / 2 * 2 + at / 16][2 * half + at % 2];
    if (k < n_components)
      add_moments(window.moments(partials, k), Mixture(mixture), k, first_column, count, own_sums);
  }
}
