// A damped Newton step for a matrix of any size, by a block with a thread for each entry. Threads
// past the last entry repeat it, and count for nothing. The whole block calls every method.
// See climber.cuh.
//
// Reference: infer._reference.search._Step.

#pragma once

#include "common/block.cuh"
#include "common/linalg.cuh"

struct BlockStep {
  static constexpr int kOwn = 1;

  int size, first;
  double move[1];
  double gain, length;  // NaN if the damped matrix is not positive definite

  // `workspace` has room for size (size + 2) numbers.
  __device__ BlockStep(int size, double* workspace)
      : size(size),
        first(min(int(threadIdx.x), size - 1)),
        scales(workspace),
        solved(scales + size),
        factor(solved + size) {}

  __device__ bool counts() const { return int(threadIdx.x) < size; }

  // A stage's totals, with a lower triangle if it is narrow, and else for one column after another.
  __device__ void read(const double* all, bool is_narrow) {
    totals = all, own_slope = all[1 + first];
    row = all + 1 + size + (is_narrow ? triangle_index(first, 0) : first);
    stride = is_narrow ? 1 : 1 + 2 * size;
    own_diagonal = row[first * stride];
  }

  template <typename T>
  __device__ T sum(T own) const {
    return block_reduce(counts() ? own : 0, Sum());
  }

  __device__ double value() const { return totals[0]; }
  __device__ double& slope(int) { return own_slope; }
  __device__ double& diagonal(int) { return own_diagonal; }

  __device__ double magnitude() const {
    double total = fabs(own_slope);
    for (int j = 0; j <= first; ++j) total += fabs(row[j * stride]);
    return fabs(value()) + sum(total);
  }

  __device__ void rescale_matrix(const double (&scale)[1]) {
    if (counts()) scales[first] = scale[0];
    own_diagonal = own_diagonal * scale[0] * scale[0];
    __syncthreads();
  }

  __device__ void solve(double damping) {
#pragma unroll 1
    for (int j = 0; j < size; ++j) {
      const bool is_below = counts() && first >= j;
      double entry = own_diagonal + damping;
      if (is_below) {
        if (first > j) entry = row[j * stride] * scales[first] * scales[j];
#pragma unroll 8
        for (int k = 0; k < j; ++k) entry -= at(first, k) * at(j, k);
        if (first == j) at(j, j) = rsqrt(entry);
      }
      __syncthreads();
      if (is_below && first > j) at(first, j) = entry * at(j, j);
      __syncthreads();
    }
    move[0] = substitute<true>(substitute<false>(own_slope));
    const double squared = sum(square(move[0]));
    gain = (sum(own_slope * move[0]) + damping * squared) / 2, length = sqrt(squared);
  }

  // These three are as in step.cuh.
  __device__ double whitened_square() const { return sum(square(substitute<false>(move[0]))); }

  __device__ double least_pivot() const {
    return 1 / square(block_reduce(at(first, first), Max()));
  }

  template <typename Visit>
  __device__ void invert(const double (&scale)[1], double* out, Visit visit) {
    // Column c of the factor's inverse goes along row c of the empty upper triangle.
#pragma unroll 1
    for (int i = first + 1; i < size && counts(); ++i) {
      double total = 0;
#pragma unroll 8
      for (int k = i - 1; k >= first; --k) total -= at(i, k) * at(first, k);
      at(first, i) = total * at(i, i);
    }
    __syncthreads();
#pragma unroll 1
    for (int i = size - 1; i >= first; --i) {
      double total = 0;
#pragma unroll 8
      for (int k = i; k < size; ++k) total += at(i, k) * at(first, k);
      if (out) out[triangle_index(i, first)] = total * scales[i] * scale[0];
      if (i == first) visit(0, total);
    }
  }

 private:
  const double *totals, *row;
  int stride;
  double own_slope, own_diagonal;
  double *scales, *solved;
  double* factor;  // Cholesky's, by columns, with the reciprocals of its diagonal

  __device__ double& at(int i, int j) const { return factor[j * size + i]; }

  // This thread's entry of the solution under the factor, or under its transpose.
  template <bool Transposed>
  __device__ double substitute(double right) const {
#pragma unroll 1
    for (int step = 0; step < size; ++step) {
      const int j = Transposed ? size - 1 - step : step;
      if (counts() && first == j) solved[j] = right *= at(j, j);
      __syncthreads();
      if (Transposed ? first < j : first > j) {
        right -= (Transposed ? at(j, first) : at(first, j)) * solved[j];
      }
    }
    __syncthreads();
    return right;
  }
};
