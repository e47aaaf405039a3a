// The weighted moments of a tile of whitened points, at any number of dimensions.

#pragma once

#include "common/linalg.cuh"
#include "common/warp.cuh"

// A warp sums a square patch of the moments' triangle at a time.
constexpr int kPatch = 4;

// Adds the patch whose corner is (top, left) to `moments`. The whole warp calls this.
template <int Rows, typename Real>
__device__ void add_patch(const Real* points,   // (D + 1, Rows): ones, then y
                          const Real* weights,  // (Rows,)
                          int n_dims, int top, int left, double* moments) {
  constexpr int kRun = 16 / sizeof(Real);
  const int i = top + lane_index() / kPatch, j = left + lane_index() % kPatch;
  const bool writes = lane_index() < kPatch * kPatch && j <= i && i <= n_dims;
  double* target = moments + triangle_index(Index(i), Index(j));
  const double before = writes ? *target : 0;

  Real sums[kPatch * kPatch] = {};
#pragma unroll
  for (int first = 0; first < Rows; first += kRun * kWarpSize) {
    const int row = first + kRun * lane_index();
    const Vector<Real, kRun> weight = load_vector<kRun>(weights + row);
    Vector<Real, kRun> down[kPatch], across[kPatch];
#pragma unroll
    for (int a = 0; a < kPatch; ++a) {
      down[a] = load_vector<kRun>(points + min(top + a, n_dims) * Rows + row);
      across[a] = load_vector<kRun>(points + min(left + a, n_dims) * Rows + row);
    }
#pragma unroll
    for (int r = 0; r < kRun; ++r) {
#pragma unroll
      for (int a = 0; a < kPatch; ++a) {
        const Real weighted = weight[r] * down[a][r];
#pragma unroll
        for (int b = 0; b < kPatch; ++b) sums[a * kPatch + b] += weighted * across[b][r];
      }
    }
  }
  const Real total = warp_transposed_sum(sums);
  if (writes) *target = before + total;
}

// The whole block calls this, between barriers.
template <int Rows, typename Real>
__device__ void add_moments(const Real* points, const Real* weights, int n_dims, double* moments) {
  int top = 0, left = warp_index() * kPatch;
#pragma unroll 1
  for (;; left += warp_count() * kPatch) {
    while (left > top) {
      top += kPatch;
      left -= top;
    }
    if (top > n_dims) return;
    add_patch<Rows>(points, weights, n_dims, top, left, moments);
  }
}
