// Covariance matrices in global memory. `size` is the number of training points, padded with
// dropped ones to a multiple of 32.
//
// Launch: `blocks_per_task` blocks a task, and a warp for each tile of 32 x 32 entries.
// Reference: gp._reference.matrices.

#include "common/warp.cuh"
#include "gp/covariances.cuh"

struct Tile {
  Index position;  // of the task
  int top, column;

  __device__ Tile(unsigned blocks_per_task, int size) : position(blockIdx.x / blocks_per_task) {
    const int tile = blockIdx.x % blocks_per_task * warp_count() + warp_index();
    top = tile / (size / kWarpSize) * kWarpSize;
    column = tile % (size / kWarpSize) * kWarpSize + lane_index();
  }
};

// The tiles above the diagonal are zero.
template <typename Stored, typename Real, int D, typename Covariance>
__global__ void training_matrices(GP_PARAMETERS,
                                  const double* __restrict__ jitters,  // (tasks,) or null
                                  Real* __restrict__ matrices,   // (tasks, size, size) or null
                                  Real* __restrict__ diagonals,  // (tasks, size)
                                  Real* __restrict__ targets,    // (tasks, n_targets, size)
                                  Index size, Index n_targets, Index blocks_per_task) {
  const Tile tile(blocks_per_task, size);
  if (tile.top >= size) return;
  const auto training = GP_TRAINING_OF(tasks[tile.position]);
  const int j = tile.column, left = j - lane_index();
  Real diagonal = 0;
  if (left == tile.top) {
    diagonal = training.diagonal(j, jitters ? jitters[tile.position] : 0);
    diagonals[tile.position * size + j] = diagonal;
    for (int output = 0; output < n_targets; ++output) {
      targets[(tile.position * n_targets + output) * size + j] = training.target(j, output);
      if (!training.is_valid(j, output)) raise_flag(flag);
    }
  }
  if (!matrices) return;

  Real* out = matrices + (tile.position * size + tile.top) * size + j;
  const unsigned rows_seen = __ballot_sync(kAllLanes, training.sees(tile.top + lane_index()));
  if (left > tile.top || !rows_seen) {
    for (int i = tile.top; i < tile.top + kWarpSize; ++i, out += size) *out = i == j;
    return;
  }
  const int last = training.n_points - 1;
  const unsigned seen = training.sees(j) ? rows_seen : 0;
  const auto own = training.point(min(j, last));
#pragma unroll(Covariance::kCost <= 32 ? 4 : 1)
  for (int row = 0; row < kWarpSize; ++row, out += size) {
    const int i = tile.top + row;
    const Real entry = training.covariance.value(training.point(min(i, last)), own, false);
    *out = i == j ? diagonal : seen >> row & 1 ? entry : 0;
  }
}

// For the new points first, ..., first + n_rows - 1: their covariances with the training points,
// and their variances. If Slopes, the derivatives of both by the new point's entry `column`.
template <typename Stored, typename Real, int D, typename Covariance, bool Slopes>
__global__ void cross_matrices(GP_PARAMETERS,
                               const Stored* __restrict__ x_new,  // (rows, D)
                               Real* __restrict__ matrices,       // (tasks, n_rows, size)
                               Real* __restrict__ variances,      // (tasks, n_rows)
                               Index size, Index first, Index n_rows, Index column,
                               Index blocks_per_task) {
  using Point = Values<Stored, D>;
  const Tile tile(blocks_per_task, size);
  if (tile.top >= n_rows) return;
  const Task task = tasks[tile.position];
  const auto training = GP_TRAINING_OF(task);
  const auto entry = [&](const Point& a, const Point& b, bool same) {
    if constexpr (Slopes) return (1 + same) * training.covariance.slope(a, b, same, column);
    return training.covariance.value(a, b, same);
  };
  const int j = tile.column, height = min(n_rows - tile.top, Index(kWarpSize));
  const int n_new = max(min(task.n_new - first - tile.top, Index(height)), Index(0));
  x_new += (task.first_new + first + tile.top) * D;
  if (j < height) {
    const Stored* point = x_new + j * D;
    if (j < n_new && !is_finite<Stored, D>(point)) raise_flag(flag);
    variances[tile.position * n_rows + tile.top + j] =
        j < n_new ? entry(Point(point), Point(point), true) : 0;
  }

  Real* out = matrices + (tile.position * n_rows + tile.top) * size + j;
  int row = 0;
  if (training.sees(j)) {
    const Point own = training.point(j);
#pragma unroll(Covariance::kCost <= 32 ? 4 : 1)
    for (; row < n_new; ++row, out += size) *out = entry(Point(x_new + row * D), own, false);
  }
  for (; row < height; ++row, out += size) *out = 0;
}
