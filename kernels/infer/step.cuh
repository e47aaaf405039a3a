// A damped Newton step, from a matrix whose diagonal is about 1. It lives in one thread.
//
// Reference: infer._reference.search._Step.

#pragma once

#include "common/linalg.cuh"
#include "infer/member.cuh"

template <int N>
struct Step {
  static constexpr int kTriangle = N * (N + 1) / 2;

  double factor[kTriangle];  // Cholesky's, with the reciprocals of its diagonal
  double move[N];
  double gain, length;  // NaN if the damped matrix is not positive definite

  __device__ __forceinline__ void solve(const double* matrix, const double* slopes,
                                        double damping) {
    for_each<N>([&](int i) {
      for_each<N>([&](int j) {
        if (j > i) return;
        double entry = matrix[triangle_index(i, j)] + (i == j ? damping : 0);
        for_each<N>([&](int k) {
          if (k < j) entry -= at(i, k) * at(j, k);
        });
        factor[triangle_index(i, j)] = i == j ? rsqrt(entry) : entry * at(j, j);
      });
      move[i] = slopes[i];
    });
    whiten(move);
    double rise = 0, squared = 0;
    for_each<N>([&](int back) {
      const int i = N - 1 - back;
      for_each<N>([&](int k) {
        if (k > i) move[i] -= at(k, i) * move[k];
      });
      move[i] *= at(i, i);
      rise += slopes[i] * move[i], squared += square(move[i]);
    });
    gain = (rise + damping * squared) / 2, length = sqrt(squared);
  }

  // The damping that should bring the step to the radius, by Hebden's iteration.
  __device__ __forceinline__ double next_damping(double damping, double radius) const {
    double whitened[N], squared = 0;
    for_each<N>([&](int i) { whitened[i] = move[i]; });
    whiten(whitened);
    for_each<N>([&](int i) { squared += square(whitened[i]); });
    const double more = (length / radius - 1) * square(length) / squared;
    return more > 0 ? damping + more : max(4 * damping, 1e-6);
  }

  __device__ __forceinline__ double least_pivot() const {
    double largest = 0;
    for_each<N>([&](int i) { largest = max(largest, at(i, i)); });
    return 1 / square(largest);
  }

  // Calls `visit(i, j, entry)` for the lower triangle of the matrix's inverse. It spoils the
  // factor.
  template <typename Visit>
  __device__ __forceinline__ void invert(Visit visit) {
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
        visit(i, j, total);
      });
    });
  }

 private:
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
