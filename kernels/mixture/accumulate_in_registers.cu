// The E-step of a small mixture in one pass: the log-likelihood and each component's moments.
//
// Warp k keeps component k's parameters and moments in registers. Only rows and their log joint
// densities cross between warps, with one barrier per tile of rows.
//
// Launch: `blocks_per_member` blocks of K warps a member. Reference: mixture._reference.accumulate.

#include "common/warp.cuh"
#include "gaussian/whitening.cuh"

template <typename Real, int D>
struct Component {
  Real high[D], bias[D], whitener[triangle_index(D, 0)];
  Real offset;  // in base 2, as are the log joint densities

  __device__ Component(const double* mean, const double* matrix, double natural_offset)
      : offset(Real(natural_offset * kLog2E)) {
#pragma unroll
    for (int i = 0; i < D; ++i) {
      high[i] = Real(mean[i]);
      bias[i] = whitening_bias<Real>(mean, matrix, D, i);
#pragma unroll
      for (int j = 0; j <= i; ++j) whitener[triangle_index(i, j)] = Real(matrix[i * D + j]);
    }
  }

  // Whitens `row` into y and returns its log joint density.
  __device__ Real score(const Real* row, Real (&y)[D]) const {
#pragma unroll
    for (int i = 0; i < D; ++i) y[i] = bias[i];
    Real distance = 0;
#pragma unroll
    for (int j = 0; j < D; ++j) {
      const Real difference = row[j] - high[j];
#pragma unroll
      for (int i = j; i < D; ++i) y[i] += whitener[triangle_index(i, j)] * difference;
      distance += square(y[j]);
    }
    return offset - Real(0.5 * kLog2E) * distance;
  }
};

template <typename Real, int D>
struct Moments {
  Real sums[moment_count(D)] = {};

  __device__ void add(Real weight, const Real (&y)[D]) {
    sums[0] += weight;
#pragma unroll
    for (int i = 0; i < D; ++i) {
      const Real weighted = weight * y[i];
      sums[triangle_index(i + 1, 0)] += weighted;
#pragma unroll
      for (int j = 0; j <= i; ++j) sums[triangle_index(i + 1, j + 1)] += weighted * y[j];
    }
  }

  // The whole warp calls this.
  __device__ void store_warp_total(double* out) const {
    constexpr int kRun = 16;
#pragma unroll
    for (int first = 0; first < moment_count(D); first += kRun) {
      double run[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) run[i] = first + i < moment_count(D) ? sums[first + i] : 0;
      const double total = warp_transposed_sum(run);
      const int at = first + lane_index();
      if (lane_index() < kRun && at < moment_count(D)) out[at] = total;
    }
  }
};

// This thread's share of a tile on its way from global to shared memory.
template <typename Real, int D, int Rows, int Threads>
struct Staging {
  // An odd stride between rows keeps the lanes that read them in different banks.
  static constexpr int kStride = D | 1;
  static constexpr int kShare = ceil_div(Rows * D, Threads);
  Real values[kShare];

  // Rows that do not exist read as zero.
  __device__ void fetch(const Real* tile, int rows_left) {
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const int at = i * Threads + threadIdx.x;
      values[i] = at < min(rows_left, Rows) * D ? tile[at] : 0;
    }
  }

  __device__ void publish(Real* tile) const {
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const unsigned at = i * Threads + threadIdx.x;
      if ((i + 1) * Threads <= Rows * D || at < Rows * D)
        tile[at + at / D * (kStride - D)] = values[i];
    }
  }
};

template <typename Real, int D, int K, int RowsPerLane, int Resident>
__global__ void __launch_bounds__(K* kWarpSize, Resident)
    accumulate_in_registers(const Real* __restrict__ x, Index x_step,  // (members or 1, N, D)
                            const double* __restrict__ means,          // (members, K, D)
                            const double* __restrict__ whiteners,      // (members, K, D, D)
                            const double* __restrict__ offsets,        // (members, K)
                            const unsigned char* __restrict__ active,  // (members,) or null
                            double* __restrict__ partials,  // (members, blocks, K, 1 + M)
                            Index n_rows, Index blocks_per_member) {
  constexpr int kRows = RowsPerLane * kWarpSize;
  using Stage = Staging<Real, D, kRows, K * kWarpSize>;
  __shared__ Real tiles[2][kRows * Stage::kStride];
  __shared__ Vector<Real, RowsPerLane> log_joints[2][K][kWarpSize];

  const Index member = blockIdx.x / unsigned(blocks_per_member);
  const int k = warp_index(), lane = lane_index();
  const Index own = member * K + k;
  const Component<Real, D> component(means + own * D, whiteners + own * D * D, offsets[own]);

  // Each block takes a run of whole tiles; only the last tile of the data is short.
  const Index share = ceil_div(ceil_div(n_rows, Index(kRows)), blocks_per_member) * kRows;
  const Index first_row = blockIdx.x % unsigned(blocks_per_member) * share;
  int rows_left = active && !active[member] ? 0 : int(min(share, n_rows - first_row));
  x += (member * x_step * n_rows + first_row) * D;

  Stage stage;
  stage.fetch(x, rows_left);
  stage.publish(tiles[0]);
  stage.fetch(x += kRows * D, rows_left - kRows);
  __syncthreads();

  Moments<Real, D> moments;
  double log2_likelihood = 0;
#pragma unroll 1
  for (int side = 0; rows_left > 0; rows_left -= kRows, side ^= 1) {
    stage.publish(tiles[side ^ 1]);
    stage.fetch(x += kRows * D, rows_left - 2 * kRows);

    Real y[RowsPerLane][D];
    Vector<Real, RowsPerLane> mine;
#pragma unroll
    for (int u = 0; u < RowsPerLane; ++u) {
      mine[u] = component.score(tiles[side] + (u * kWarpSize + lane) * Stage::kStride, y[u]);
    }
    log_joints[side][k][lane] = mine;
    __syncthreads();

#pragma unroll
    for (int u = 0; u < RowsPerLane; ++u) {
      Real largest = mine[u], total = 0;
#pragma unroll
      for (int c = 0; c < K; ++c) largest = max(largest, log_joints[side][c][lane][u]);
#pragma unroll
      for (int c = 0; c < K; ++c) total += exp2(log_joints[side][c][lane][u] - largest);
      const bool exists = u * kWarpSize + lane < rows_left;
      moments.add(exists ? fast_divide(exp2(mine[u] - largest), total) : 0, y[u]);
      if (k == u % K && exists) log2_likelihood += largest + fast_log2(total);
    }
  }

  double* out = partials + (Index(blockIdx.x) * K + k) * (1 + moment_count(D));
  log2_likelihood = warp_reduce(log2_likelihood, Sum());
  if (lane == 0) out[0] = log2_likelihood * kLn2;
  moments.store_warp_total(out + 1);
}
