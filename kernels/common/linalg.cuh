// Small dense linear algebra in float64, on row-major n x n matrices in shared or global memory.
// All threads of a block must call each function. Each begins and ends with a barrier.

#pragma once

#include "common/base.cuh"

// The position of (i, j), j <= i, in a lower triangle packed by rows.
template <typename T>
__device__ constexpr T triangle_index(T i, T j) {
  return i * (i + 1) / 2 + j;
}

// Replaces a symmetric matrix, read from its lower triangle, by its Cholesky factor. A pivot that
// is lost in rounding makes that diagonal entry, and all later ones, NaN.
__device__ inline void block_cholesky(double* matrix, Index n) {
  __syncthreads();
#pragma unroll 1
  for (Index j = 0; j < n; ++j) {
    const double* pivot_row = matrix + j * n;
    double pivot = pivot_row[j];
#pragma unroll 2
    for (Index k = 0; k < j; ++k) pivot -= square(pivot_row[k]);
    const bool positive = pivot > 8 * Limits<double>::kEpsilon * pivot_row[j];
    const double diagonal = positive ? sqrt(pivot) : not_a_number<double>();
    __syncthreads();
#pragma unroll 1
    for (Index i = j + threadIdx.x; i < n; i += blockDim.x) {
      double* row = matrix + i * n;
      if (i == j) {
        row[j] = diagonal;
        continue;
      }
      double entry = row[j];
#pragma unroll 2
      for (Index k = 0; k < j; ++k) entry -= row[k] * pivot_row[k];
      row[j] = entry / diagonal;
      matrix[j * n + i] = 0;
    }
    __syncthreads();
  }
}

// inverse = lower^-1, by forward substitution with a thread per column.
__device__ inline void block_invert_lower(const double* lower, double* inverse, Index n) {
  __syncthreads();
#pragma unroll 1
  for (Index j = threadIdx.x; j < n; j += blockDim.x) {
#pragma unroll 1
    for (Index i = 0; i < n; ++i) {
      double entry = i == j;
#pragma unroll 2
      for (Index k = j; k < i; ++k) entry -= lower[i * n + k] * inverse[k * n + j];
      inverse[i * n + j] = i < j ? 0 : entry / lower[i * n + i];
    }
  }
  __syncthreads();
}
