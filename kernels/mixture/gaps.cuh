// A row with missing entries under one full covariance, in float64.
//
// Let Q be an orthonormal basis of the whitener's columns for the missing entries. Given the rest,
// the whitened row has mean y = (I - Q Q^T) W (x - mean), whatever fills the gaps in x, and
// covariance Q Q^T.
//
// The kernels that use this have kGapRows threads, a row each. Their blocks have large workspaces,
// so a few blocks take turns at the `n_tasks` of the plan.

#pragma once

#include "mixture/window.cuh"

constexpr int kGapRows = 64;

struct GappedRow {
  // (1 + most missing, 1 + D, kGapRows): the point (1, y), then the points (0, q).
  double* points;
  int n_dims, n_missing;

  __device__ GappedRow(double* workspaces, Index n_dims, Index most_missing)
      : points(workspaces + blockIdx.x * (most_missing + 1) * (n_dims + 1) * kGapRows),
        n_dims(n_dims),
        n_missing(0) {}

  __device__ double* tile(int point) const {
    return points + Index(point) * (n_dims + 1) * kGapRows;
  }
  __device__ double& entry(int point, int i) const {
    return tile(point)[(i + 1) * kGapRows + threadIdx.x];
  }

  // Fills this thread's points, and returns the log joint density of the observed entries.
  template <typename Stored>
  __device__ double whiten(const Stored* x, const Mixture& mixture, Index k) {
    const double *mean = mixture.mean(k), *whitener = mixture.whitener(k);
#pragma unroll 4
    for (int j = 0; j < n_dims; ++j) entry(0, j) = isnan(x[j]) ? 0 : x[j] - mean[j];
    whiten_in_place(whitener);
    // Taking the gaps from the last keeps q zero above its own entry, as the whitener is.
    double value = mixture.offset(k);
    n_missing = 0;
    for (int j = n_dims - 1;; --j) {
      while (j >= 0 && !isnan(x[j])) --j;
      if (j < 0) break;
      const int q = ++n_missing;
#pragma unroll 4
      for (int i = 0; i < n_dims; ++i) entry(q, i) = __ldg(whitener + i * n_dims + j);
      for (int earlier = 1; earlier < q; ++earlier) project_out(earlier, q, j);
      const double scale = rsqrt(dot(q, q, j));
      for (int i = j; i < n_dims; ++i) entry(q, i) *= scale;
      project_out(q, 0, j);
      value += log(scale) + 0.5 * kLog2Pi;
    }
    return value - 0.5 * dot(0, 0, 0);
  }

 private:
  // From the last entries to the first, a panel at a time.
  __device__ void whiten_in_place(const double* whitener) const {
    constexpr int kPanel = 8;
    for (int top = (n_dims - 1) / kPanel * kPanel; top >= 0; top -= kPanel) {
      double y[kPanel] = {};
#pragma unroll 2
      for (int j = 0; j < min(top + kPanel, n_dims); ++j) {
        const double difference = entry(0, j);
#pragma unroll
        for (int i = 0; i < kPanel; ++i)
          y[i] += whitener[min(top + i, n_dims - 1) * n_dims + j] * difference;
      }
#pragma unroll
      for (int i = 0; i < kPanel; ++i) {
        if (top + i < n_dims) entry(0, top + i) = y[i];
      }
    }
  }

  __device__ double dot(int a, int b, int first) const {
    double sum = 0;
#pragma unroll 4
    for (int i = first; i < n_dims; ++i) sum += entry(a, i) * entry(b, i);
    return sum;
  }

  __device__ void project_out(int unit, int point, int first) const {
    const double along = dot(unit, point, first);
    const double* __restrict__ source = &entry(unit, 0);
    double* __restrict__ target = &entry(point, 0);
#pragma unroll 4
    for (int i = first; i < n_dims; ++i) target[i * kGapRows] -= along * source[i * kGapRows];
  }
};
