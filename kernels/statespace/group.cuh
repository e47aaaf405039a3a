// The threads that work on one series, and the matrices that they hold in registers.
//
// A lone thread holds every row of a matrix. In a larger group each thread holds one row, and every
// thread has its own copy of a vector. All the group's threads must call each collective. The
// groups of one warp may be at different steps of their series.

#pragma once

#include "common/warp.cuh"

template <int Size, int Threads>
struct Group {
  static constexpr bool kIsLone = Threads == 1;
  static constexpr int kRows = kIsLone ? Size : 1;
  static constexpr int kPitch = Size | 1;  // Odd, so that a column meets no bank twice.
  using Whole = double[Size];
  using Own = double[kRows];
  using Matrix = double[kRows][Size];

  struct Exchange {
    double vector[Size], matrix[Size][kPitch];
  };

  Exchange* exchange;

  __device__ static int lane() { return threadIdx.x % Threads; }

  // A thread beyond the last row repeats that row's work, and writes nothing.
  __device__ static bool is_active() { return lane() < Size; }
  __device__ static int row(int k) { return kIsLone ? k : min(lane(), Size - 1); }
  __device__ static bool holds(int row) { return kIsLone || lane() == row; }
  __device__ static int place_of(int row) { return kIsLone ? row : 0; }

  __device__ static void sync() {
    if constexpr (Threads > kWarpSize) {
      __syncthreads();
    } else if constexpr (!kIsLone) {
      __syncwarp((kAllLanes >> (kWarpSize - Threads)) << (lane_index() - lane()));
    }
  }

  // The entry of a vector that goes with this thread's k-th row.
  __device__ static double pick(const Whole& vector, int k) {
    if constexpr (kIsLone) return vector[k];
    double found = vector[Size - 1];
#pragma unroll
    for (int j = 0; j < Size - 1; ++j) found = j == lane() ? vector[j] : found;
    return found;
  }

  __device__ static double dot(const Whole& a, const double* b) {
    double total = a[0] * b[0];
#pragma unroll
    for (int j = 1; j < Size; ++j) total += a[j] * b[j];
    return total;
  }

  __device__ void share(const Own& own, Whole& whole) const {
    if constexpr (!kIsLone) {
      sync();
      if (is_active()) exchange->vector[lane()] = own[0];
      sync();
    }
#pragma unroll
    for (int j = 0; j < Size; ++j) whole[j] = kIsLone ? own[place_of(j)] : exchange->vector[j];
  }

  // From then until the next matrix is published, every thread can read all of it with `at`.
  __device__ void publish(const Matrix& matrix) const {
    if constexpr (!kIsLone) {
      sync();
      if (is_active()) {
#pragma unroll
        for (int j = 0; j < Size; ++j) exchange->matrix[lane()][j] = matrix[0][j];
      }
      sync();
    }
  }

  __device__ double at(const Matrix& published, int i, int j) const {
    return kIsLone ? published[place_of(i)][j] : exchange->matrix[i][j];
  }

  __device__ void transpose(Matrix& published) const {
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
#pragma unroll
      for (int j = 0; j < Size; ++j) {
        if constexpr (!kIsLone) {
          published[k][j] = exchange->matrix[j][row(k)];
        } else if (j < k) {
          const double lower = published[k][j];
          published[k][j] = published[j][k], published[j][k] = lower;
        }
      }
    }
  }

  // A lone thread copies the lower triangle, so the compiler drops all work on the upper one.
  __device__ static void mirror(Matrix& matrix) {
    if constexpr (kIsLone) {
#pragma unroll
      for (int k = 0; k < Size; ++k) {
#pragma unroll
        for (int j = 0; j < k; ++j) matrix[j][k] = matrix[k][j];
      }
    }
  }

  // Rounding makes the rows of different threads drift apart, and an explosive transition would
  // amplify that. Averaging with the transpose every few steps is enough.
  __device__ void keep_symmetric(Matrix& matrix, Index step) const {
    mirror(matrix);
    if (kIsLone || step % 4 != 0) return;
    publish(matrix);
#pragma unroll
    for (int j = 0; j < Size; ++j) matrix[0][j] = (matrix[0][j] + at(matrix, j, row(0))) / 2;
  }
};
