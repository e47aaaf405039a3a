// The E-step of a small mixture in one pass: the log-likelihood and each component's moments.
//
// Warp k keeps component k's parameters and moments in registers. Only rows and their joint
// densities cross between warps, with one barrier per tile of rows.

#pragma once

#include "common/warp.cuh"
#include "mixture/records.cuh"

// Log joint densities times this give each row to its best component, or share it between ties.
constexpr double kSharpness = 0x1p40;

template <typename Real, int D, bool Diagonal>
struct alignas(16) Component {
  Real high[D], bias[D], whitener[Diagonal ? D : triangle_index(D, 0)];
  Real offset, slope;  // in base 2, as are the log joint densities

  // A warp calls this on a Component in shared memory, and each lane rounds one row.
  __device__ void fill(const Mixture& mixture, int k, Real sharpness) {
    const int i = min(lane_index(), D - 1);
    const double mean = mixture.mean(k)[i], *row = mixture.whitener(k) + (Diagonal ? i : i * D);
    const Real low = Real(Real(mean) - mean);
    const bool writes = lane_index() < D;
    Real sum = 0;
#pragma unroll
    for (int j = 0; j < (Diagonal ? 1 : D); ++j) {
      const Real entry = Real(row[j]);
      sum += entry * (Diagonal ? low : __shfl_sync(kAllLanes, low, j));
      if (writes && j <= i) whitener[Diagonal ? i : triangle_index(i, j)] = entry;
    }
    if (writes) high[i] = Real(mean), bias[i] = sum;
    if (lane_index() > 0) return;
    offset = Real(mixture.offset(k) * kLog2E) * sharpness;
    slope = Real(-0.5 * kLog2E) * sharpness;
  }

  // Whitens `row` into y and returns its log joint density.
  __device__ Real score(const Vector<Real, D>& row, Real (&y)[D]) const {
#pragma unroll
    for (int i = 0; i < D; ++i) y[i] = sizeof(Real) == 4 ? bias[i] : 0;
    Real distance = 0;
#pragma unroll
    for (int j = 0; j < D; ++j) {
      const Real difference = row[j] - high[j];
      if constexpr (Diagonal) {
        y[j] += whitener[j] * difference;
      } else {
#pragma unroll
        for (int i = j; i < D; ++i) y[i] += whitener[triangle_index(i, j)] * difference;
      }
      distance += square(y[j]);
    }
    return offset + slope * distance;
  }
};

template <typename Real, int D, bool Diagonal>
struct Moments {
  static constexpr int kCount = moment_count(D, Diagonal);
  Real sums[kCount] = {};

  __device__ void add(Real weight, const Real (&y)[D]) {
    sums[0] += weight;
#pragma unroll
    for (int i = 0; i < D; ++i) {
      const Real weighted = weight * y[i];
      if constexpr (Diagonal) {
        sums[1 + i] += weighted;
        sums[1 + D + i] += weighted * y[i];
      } else {
        sums[triangle_index(i + 1, 0)] += weighted;
#pragma unroll
        for (int j = 0; j <= i; ++j) sums[triangle_index(i + 1, j + 1)] += weighted * y[j];
      }
    }
  }

  // The whole warp calls this.
  __device__ void add_warp_total_to(double* out) const {
    constexpr int kRun = 16;
#pragma unroll
    for (int first = 0; first < kCount; first += kRun) {
      Real run[kRun];
#pragma unroll
      for (int i = 0; i < kRun; ++i) run[i] = first + i < kCount ? sums[first + i] : 0;
      const Real total = warp_transposed_sum(run);
      const int at = first + lane_index();
      if (lane_index() < kRun && at < kCount) out[at] += total;
    }
  }
};

// A joint density is exchanged times 2^kLift, so that each warp makes one exponential for a row. If
// the row's total is outside [1, 2^(6 kLift / 5)], as it is in a hard pass, the logs decide.
template <typename Real>
struct Joint {
  static constexpr int kLift = sizeof(Real) == 4 ? 100 : 800;

  // Adding the lift to the log would round it.
  __device__ static Real lifted(Real log2_joint) {
    if (sizeof(Real) == 8 && log2_joint > kLift) log2_joint = kLift;  // Its exponential would wrap.
    const Real root = exp2_of_negative(Real(0.5) * log2_joint);
    return square(root * power_of_two<Real>(kLift / 2));
  }
  __device__ static bool holds(Real total) {
    return total >= 1 && total <= power_of_two<Real>(kLift / 5 * 6);
  }
};

// This thread's share of a tile on its way from global to shared memory.
template <typename Stored, typename Real, int D, int Rows, int Threads>
struct Staging {
  // Rows move in runs of up to 16 bytes. An odd number of those between rows keeps the lanes that
  // read them in different banks.
  static constexpr int kRun = D % 4 == 0 && sizeof(Real) == 4 ? 4 : D % 2 == 0 ? 2 : 1;
  static constexpr int kRuns = D / kRun, kStride = (kRuns | 1) * kRun;
  static constexpr int kShare = ceil_div(Rows * kRuns, Threads);
  Vector<Stored, kRun> runs[kShare];

  // Rows that do not exist repeat the last.
  __device__ void fetch(const Stored* __restrict__ tile, int rows_left) {
    const int last = (min(rows_left, Rows) - 1) * kRuns;
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const unsigned at = i * Threads + threadIdx.x;
      runs[i] = load_vector<kRun>(tile + kRun * min(int(at), last + int(at % kRuns)));
    }
  }

  __device__ void publish(Real* tile) const {
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const unsigned at = i * Threads + threadIdx.x;
      Vector<Real, kRun> run;
#pragma unroll
      for (int e = 0; e < kRun; ++e) run[e] = runs[i][e];
      if ((i + 1) * Threads <= Rows * kRuns || at < Rows * kRuns)
        store_vector(tile + kRun * at + at / kRuns * (kStride - D), run);
    }
  }
};

// Adds the statistics of `rows_left` rows to `sums`, this warp's (1 + M,). The whole block calls
// it.
template <typename Real, int K, int D, bool Diagonal, bool Weighted, int RowsPerLane,
          typename Stored>
__device__ void accumulate_in_registers(const Stored* __restrict__ x,
                                        const double* __restrict__ weights, double weight_unit,
                                        int rows_left, const Mixture& mixture, bool hard,
                                        double* sums) {
  constexpr int kRows = RowsPerLane * kWarpSize;
  using Stage = Staging<Stored, Real, D, kRows, K * kWarpSize>;
  __shared__ Component<Real, D, Diagonal> components[K];
  __shared__ __align__(16) Real tiles[2][kRows * Stage::kStride];
  __shared__ Vector<Real, RowsPerLane> log_joints[2][K][kWarpSize], joints[2][K][kWarpSize];
  const int k = warp_index(), lane = lane_index();

  Stage stage;
  stage.fetch(x, rows_left);
  components[k].fill(mixture, k, hard ? Real(kSharpness) : 1);
  stage.publish(tiles[0]);
  stage.fetch(x += kRows * D, rows_left - kRows);
  __syncthreads();

  const Component<Real, D, Diagonal> component = components[k];
  Moments<Real, D, Diagonal> moments;
  const double weight_scale = Weighted ? 1 / weight_unit : 1;
  double log2_likelihood = 0;
#pragma unroll 1
  for (int side = 0; rows_left > 0; rows_left -= kRows, side ^= 1) {
    stage.publish(tiles[side ^ 1]);
    stage.fetch(x += kRows * D, rows_left - 2 * kRows);

    Real y[RowsPerLane][D], weight[RowsPerLane];
    Vector<Real, RowsPerLane> logs, mine;
#pragma unroll
    for (int u = 0; u < RowsPerLane; ++u) {
      const int row = u * kWarpSize + lane;
      if constexpr (Weighted) weight[u] = row < rows_left ? Real(weights[row] * weight_scale) : 0;
      logs[u] = component.score(load_vector<D>(tiles[side] + row * Stage::kStride), y[u]);
      mine[u] = Joint<Real>::lifted(logs[u]);
    }
    weights += kRows;
    log_joints[side][k][lane] = logs, joints[side][k][lane] = mine;
    __syncthreads();

    Real totals[RowsPerLane] = {}, levels[RowsPerLane] = {};
    bool holds = true;
#pragma unroll
    for (int u = 0; u < RowsPerLane; ++u) {
#pragma unroll
      for (int c = 0; c < K; ++c) totals[u] += joints[side][c][lane][u];
      holds &= Joint<Real>::holds(totals[u]);
    }
#pragma unroll
    for (int u = 0; u < RowsPerLane && !holds; ++u) {
      levels[u] = log_joints[side][0][lane][u], totals[u] = 0;
#pragma unroll 1
      for (int c = 1; c < K; ++c) levels[u] = max(levels[u], log_joints[side][c][lane][u]);
#pragma unroll 1
      for (int c = 0; c < K; ++c) {
        const Real own = Joint<Real>::lifted(log_joints[side][c][lane][u] - levels[u]);
        totals[u] += own, mine[u] = c == k ? own : mine[u];
      }
    }
#pragma unroll
    for (int u = 0; u < RowsPerLane; ++u) {
      const Real scale = Weighted ? weight[u] : 1;
      const bool counts = Weighted ? scale > 0 : u * kWarpSize + lane < rows_left;
      moments.add(counts ? scale * (mine[u] * ordinary_reciprocal(totals[u])) : 0, y[u]);
      if (k == u % K && counts)
        log2_likelihood +=
            scale * (levels[u] + fast_log2(totals[u] * power_of_two<Real>(-Joint<Real>::kLift)));
    }
  }

  moments.add_warp_total_to(sums + 1);
  log2_likelihood = warp_reduce(log2_likelihood, Sum());
  if (lane == 0) sums[0] += log2_likelihood * (hard ? kLn2 / kSharpness : kLn2);
}
