// Forward substitution by a block, for 128 rows and 32 of their entries at a time.
//
// A step takes off the terms before it as a matrix product. Within the step a thread substitutes
// its own row, since multiplying by an inverted block would cost digits.

#pragma once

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

// Columns `First` to `First` + 7 of the corner. A lane's `row` starts at the column in hand, and
// moves down by one with each, so that the loop need not be unrolled.
template <int First, typename Real>
__device__ __forceinline__ void factor_columns(Room<Real>& room, Real (&row)[kStep]) {
#pragma unroll 1
  for (int j = First; j < First + 8; ++j) {
    const Real root = sqrt(__shfl_sync(kAllLanes, row[0], j)), inverse = 1 / root;
    const Real entry = lane_index() < j ? 0 : lane_index() == j ? root : row[0] * inverse;
    room.step.rows[lane_index()][j] = entry;
    room.step.factor[lane_index()][j] = lane_index() == j ? inverse : entry;
#pragma unroll
    for (int k = 1; k < kStep - First; ++k) {
      row[k - 1] = row[k] - entry * __shfl_sync(kAllLanes, entry, (j + k) % kStep);
    }
  }
}

// Cholesky's method on the first 32 rows, by one warp. A pivot that is not positive leaves NaN.
template <typename Real>
__device__ void factor_corner(Room<Real>& room) {
  Real row[kStep];
#pragma unroll
  for (int j = 0; j < kStep; ++j) row[j] = room.step.rows[lane_index()][j];
  factor_columns<0>(room, row), factor_columns<8>(room, row);
  factor_columns<16>(room, row), factor_columns<24>(room, row);
}

// Solves for the entries from j on, given those from `start` up to j. If it `opens` a column of
// the factor, the rows are the factor's own from j on. The whole block calls this.
template <typename Real>
__device__ __forceinline__ void substitute_step(Room<Real>& room, const Real* factor, Real* rows,
                                                Index size, int height, int start, int j,
                                                bool opens) {
  constexpr int kWarps = kRows / kWarpSize;
  Real block[kStep / kWarps];
#pragma unroll
  for (int i = 0; i < kStep / kWarps; ++i) {
    block[i] = factor[(j + kWarps * i + warp_index()) * size + j + lane_index()];
  }
  const Real inverse = 1 / factor[(j + lane_index()) * (size + 1)];
  StepProduct<Real> product = {height, kStep};
  product.start_from_minus(rows + j, size);
  product.add(rows, factor + j * size, size, start, j, room.stages);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kStep / kWarps; ++i) {
    const int row = kWarps * i + warp_index();
    room.step.factor[row][lane_index()] = row == lane_index() ? inverse : block[i];
  }
  product.for_each_pair([&](int row, int column, const double* pair) {
    room.step.rows[row][column] = -Real(pair[0]), room.step.rows[row][column + 1] = -Real(pair[1]);
  });
  __syncthreads();
  if (opens) {
    if (warp_index() == 0) factor_corner(room);
    __syncthreads();
  }
  if (threadIdx.x < height && !(opens && warp_index() == 0)) {
    substitute_row(room.step.factor, room.step.rows[threadIdx.x]);
  }
  __syncwarp();
  const int end = min(height, (warp_index() + 1) * kWarpSize);
#pragma unroll 8
  for (int row = warp_index() * kWarpSize; row < end; ++row) {
    rows[row * size + j + lane_index()] = room.step.rows[row][lane_index()];
  }
}
