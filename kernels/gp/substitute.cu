// Forward substitution, in place, on the entries first, ..., last - 1 of rows from which the
// earlier entries' terms have been subtracted: row <- L^-1 row.
//
// Steps of 32 entries take off the terms before them as a matrix product. Within a step a thread
// substitutes its own row, since multiplying by an inverted block would cost digits.
//
// Launch: a block for each 128 rows. Reference: gp._reference.algebra.whiten.

#include "gp/tile_product.cuh"

constexpr int kRows = 128, kStep = 32;

template <typename Real>
using StepProduct = TileProduct<Real, kRows, kStep, 32>;

template <typename Real>
union alignas(16) Room {
  Real stages[2 * StepProduct<Real>::kStage];
  struct {
    Real factor[kStep][kStep];  // with its diagonal inverted
    Real rows[kRows][kStep + 1];
  } step;
};

template <typename Real>
__device__ void substitute_row(const Real (&factor)[kStep][kStep], Real* row) {
  Real solved[kStep];
#pragma unroll
  for (int j = 0; j < kStep; ++j) {
    Real left = row[j];
#pragma unroll
    for (int k = 0; k < j; ++k) left -= factor[j][k] * solved[k];
    solved[j] = left * factor[j][j];
  }
#pragma unroll
  for (int j = 0; j < kStep; ++j) row[j] = solved[j];
}

template <typename Real>
__global__ void __launch_bounds__(kRows, sizeof(Real) == 4 ? 4 : 3)
    substitute(const Real* __restrict__ factors,  // (tasks, size, size)
               Real* rows,                        // (tasks, all_rows, size)
               Index size, Index all_rows, Index n_rows, Index first, Index last,
               Index triangular,  // whether row i is zero before its entry i
               Index blocks_per_task) {
  constexpr int kWarps = kRows / kWarpSize;
  __shared__ Room<Real> room;
  const Index position = blockIdx.x / unsigned(blocks_per_task);
  const int top = blockIdx.x % unsigned(blocks_per_task) * kRows;
  const int height = min(int(n_rows - top), kRows), start = max(int(first), triangular ? top : 0);
  factors += position * size * size, rows += (position * all_rows + top) * size;

#pragma unroll 1
  for (int j = start; j < last; j += kStep) {
    Real block[kStep / kWarps];
#pragma unroll
    for (int i = 0; i < kStep / kWarps; ++i) {
      block[i] = factors[(j + kWarps * i + warp_index()) * size + j + lane_index()];
    }
    const Real inverse = 1 / factors[(j + lane_index()) * (size + 1)];
    StepProduct<Real> product = {height, kStep};
    product.start_from_minus(rows + j, size);
    product.add(rows, factors + j * size, size, start, j, room.stages);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kStep / kWarps; ++i) {
      const int row = kWarps * i + warp_index();
      room.step.factor[row][lane_index()] = row == lane_index() ? inverse : block[i];
    }
    product.for_each_pair([&](int row, int column, const double* pair) {
      room.step.rows[row][column] = -Real(pair[0]),
      room.step.rows[row][column + 1] = -Real(pair[1]);
    });
    __syncthreads();
    if (threadIdx.x < height) substitute_row(room.step.factor, room.step.rows[threadIdx.x]);
    __syncwarp();
    const int end = min(height, (warp_index() + 1) * kWarpSize);
#pragma unroll 8
    for (int row = warp_index() * kWarpSize; row < end; ++row) {
      rows[row * size + j + lane_index()] = room.step.rows[row][lane_index()];
    }
  }
}
