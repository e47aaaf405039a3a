// A block's tile of a b^T, summed in float64 on tensor cores. Both operands have the summed axis
// last, with the same stride; it and the ends of the sum are multiples of 32.

#pragma once

#include "common/copies.cuh"
#include "common/tensor_cores64.cuh"

// Each warp has WarpRows x 32 of the Rows x Columns entries.
template <typename Real, int Rows, int Columns, int WarpRows>
struct TileProduct {
  static constexpr int kThreads = Rows / WarpRows * Columns;
  static constexpr int kChunk = 16 / sizeof(Real), kDepth = 8 * kChunk;  // a stage has 128 B a row
  static constexpr int kStage = (Rows + Columns) * kDepth;
  static constexpr int kDown = WarpRows / 16;

  const int n_rows, n_columns;  // that exist; the second is even
  const int top = warp_index() / (Columns / 32) * WarpRows,
            left = warp_index() % (Columns / 32) * 32;
  double sums[kDown][4][4] = {};

  // Calls `visit(row, column, sums)` for each of this thread's pairs of adjacent entries.
  template <typename Visit>
  __device__ __forceinline__ void for_each_pair(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kDown; ++i) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int row = top + 8 * i + lane_row(), column = left + 8 * j + 2 * lane_column();
        if (row < n_rows && column < n_columns) visit(row, column, &sums[i / 2][j][i % 2 * 2]);
      }
    }
  }

  __device__ __forceinline__ void start_from_minus(const Real* tile, Index stride) {
    for_each_pair([&](int row, int column, double* pair) {
      const Vector<Real, 2> found = load_vector<2>(tile + row * stride + column);
      pair[0] = -found[0], pair[1] = -found[1];
    });
  }

  // Rows permute their chunks, which keeps the reads of a stage free of bank conflicts.
  __device__ static int place(int row, int chunk) {
    return row * kDepth + (chunk ^ (row % 2 * 4 + row / 2 % 2 * 2)) * kChunk;
  }

  // This lane's terms from half of a stage, in the row lane_row() below `rows`. Doubles come one at
  // a time, since each can then land in the register where the instruction wants it.
  __device__ static Vector<Real, kChunk> terms(const Real* rows, int half) {
    const int t = lane_column();
    if constexpr (sizeof(Real) == 4) {
      return load_vector<kChunk>(rows + place(lane_row(), 4 * half + t));
    } else {
      return {rows[place(lane_row(), 4 * half + t / 2) + t % 2],
              rows[place(lane_row(), 4 * half + 2 + t / 2) + t % 2]};
    }
  }

  template <int Count>
  __device__ static void fetch(Real* stage, const Real* source, int n_exist, Index stride) {
    const int own = threadIdx.x / 8, chunk = threadIdx.x % 8;
    stage += place(own, chunk), source += own * stride + chunk * kChunk;
#pragma unroll
    for (int row = 0; row < Count; row += kThreads / 8) {
      start_copy<kChunk>(stage + row * kDepth, source + row * stride, own + row < n_exist);
    }
  }

  __device__ __forceinline__ void multiply(const Real* stage) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vector<Real, kChunk> across[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) across[j] = terms(stage + (Rows + left + 8 * j) * kDepth, half);
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        const auto upper = terms(stage + (top + 16 * i) * kDepth, half);
        const auto lower = terms(stage + (top + 16 * i + 8) * kDepth, half);
#pragma unroll
        for (int s = 0; s < kChunk; s += 2) {
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            mma(sums[i][j], {upper[s], lower[s], upper[s + 1], lower[s + 1]},
                {across[j][s], across[j][s + 1]});
          }
        }
      }
    }
  }

  // Adds the terms first, ..., last - 1. The whole block calls this. `stages` has room for two,
  // and is free again after a barrier.
  __device__ __forceinline__ void add(const Real* a, const Real* b, Index stride, int first,
                                      int last, Real* stages) {
#pragma unroll 1
    for (int k = first - kDepth, turn = 0; k < last; k += kDepth, turn ^= 1) {
      finish_copies();
      __syncthreads();
      if (k + kDepth < last) {
        fetch<Rows>(stages + turn * kStage, a + k + kDepth, n_rows, stride);
        fetch<Columns>(stages + turn * kStage + Rows * kDepth, b + k + kDepth, n_columns, stride);
      }
      if (k >= first && top < n_rows && left < n_columns) multiply(stages + (turn ^ 1) * kStage);
    }
  }
};
