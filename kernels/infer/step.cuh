// A damped Newton step, from a matrix whose diagonal is about 1. It lives in one thread.
// See climber.cuh.
//
// Reference: infer._reference.search._Step.

#pragma once

#include "common/linalg.cuh"
#include "infer/member.cuh"

template <int N>
struct Step {
  static constexpr int kOwn = N, size = N, first = 0, kTriangle = N * (N + 1) / 2;

  double totals[1 + N + kTriangle];  // a stage's
  double factor[kTriangle];          // Cholesky's, with the reciprocals of its diagonal
  double move[N];
  double gain, length;  // NaN if the damped matrix is not positive definite

  template <typename T>
  __device__ static T sum(T own) {
    return own;
  }

  __device__ double value() const { return totals[0]; }
  __device__ __forceinline__ double& slope(int i) { return totals[1 + i]; }
  __device__ __forceinline__ double& diagonal(int i) { return matrix(i, i); }

  __device__ __forceinline__ double magnitude() const {
    double total = 0;
    for_each<1 + N + kTriangle>([&](int j) { total += fabs(totals[j]); });
    return total;
  }

  __device__ __forceinline__ void rescale_matrix(const double (&scale)[N]) {
    for_each<N>([&](int i) {
      for_each<N>([&](int j) {
        if (j <= i) matrix(i, j) = matrix(i, j) * scale[i] * scale[j];
      });
    });
  }

  __device__ __forceinline__ void solve(double damping) {
    for_each<N>([&](int i) {
      for_each<N>([&](int j) {
        if (j > i) return;
        double entry = matrix(i, j) + (i == j ? damping : 0);
        for_each<N>([&](int k) {
          if (k < j) entry -= at(i, k) * at(j, k);
        });
        factor[triangle_index(i, j)] = i == j ? rsqrt(entry) : entry * at(j, j);
      });
      move[i] = slope(i);
    });
    whiten(move);
    double rise = 0, squared = 0;
    for_each<N>([&](int back) {
      const int i = N - 1 - back;
      for_each<N>([&](int k) {
        if (k > i) move[i] -= at(k, i) * move[k];
      });
      move[i] *= at(i, i);
      rise += slope(i) * move[i], squared += square(move[i]);
    });
    gain = (rise + damping * squared) / 2, length = sqrt(squared);
  }

  // The move's squared length under the inverse of the damped matrix.
  __device__ __forceinline__ double whitened_square() const {
    double whitened[N], squared = 0;
    for_each<N>([&](int i) { whitened[i] = move[i]; });
    whiten(whitened);
    for_each<N>([&](int i) { squared += square(whitened[i]); });
    return squared;
  }

  __device__ __forceinline__ double least_pivot() const {
    double largest = 0;
    for_each<N>([&](int i) { largest = max(largest, at(i, i)); });
    return 1 / square(largest);
  }

  // Writes the lower triangle of the inverse, in the parameters' units, unless `out` is null. Calls
  // `visit(i, entry)` for its diagonal as it is scaled. It spoils the factor.
  template <typename Visit>
  __device__ __forceinline__ void invert(const double (&scale)[N], double* out, Visit visit) {
    for_each<N>([&](int j) {
      for_each<N>([&](int i) {
        if (i <= j) return;
        double total = 0;
        for_each<N>([&](int k) {
          if (k >= j && k < i) total -= at(i, k) * at(k, j);
        });
        factor[triangle_index(i, j)] = total * at(i, i);
      });
    });
    for_each<N>([&](int i) {
      for_each<N>([&](int j) {
        if (j > i) return;
        double total = 0;
        for_each<N>([&](int k) {
          if (k >= i) total += at(k, i) * at(k, j);
        });
        if (out) out[triangle_index(i, j)] = total * scale[i] * scale[j];
        if (i == j) visit(i, total);
      });
    });
  }

 private:
  __device__ __forceinline__ double& matrix(int i, int j) {
    return totals[1 + N + triangle_index(i, j)];
  }
  __device__ __forceinline__ double at(int i, int j) const { return factor[triangle_index(i, j)]; }

  __device__ __forceinline__ void whiten(double (&vector)[N]) const {
    for_each<N>([&](int i) {
      for_each<N>([&](int k) {
        if (k < i) vector[i] -= at(i, k) * vector[k];
      });
      vector[i] *= at(i, i);
    });
  }
};
