// A covariance's lower Cholesky factor, as a group of up to 32 threads uses it, in float64.
//
// Vectors are the thread group's scratch memory, and their entry j belongs to thread j % Threads.
// Only it writes that entry, and column j of a gradient. The whole warp calls each function.

#pragma once

#include "common/workspace.cuh"
#include "normal/choice.cuh"

template <int Threads, typename Action>
__device__ void for_own(int end, Action action) {
#pragma unroll 1
  for (int j = threadIdx.x % Threads; j < end; j += Threads) action(j);
}

// The thread group's sum of term(j) for j below `end`.
template <int Threads, typename Term>
__device__ double group_total(int end, Term term) {
  double total = 0;
  for_own<Threads>(end, [&](int j) { total += term(j); });
  return warp_reduce<Threads>(total, Sum());
}

// The thread group's scratch memory, which is shared unless there is a buffer.
template <int Threads>
__device__ double* group_vectors(unsigned char* buffer, Index group_bytes) {
  return buffer ? group_workspace<double, Threads, false>(buffer, group_bytes)
                : group_workspace<double, Threads, true>(buffer, group_bytes);
}

template <typename Real, int Threads>
struct Factor {
  const Real* values;  // (D, D) if full, and otherwise the logs of the variances, (D,)
  int n;
  bool full;

  __device__ Index size() const { return full ? Index(n) * n : n; }
  __device__ Factor operator+(Index steps) const { return {values + steps * size(), n, full}; }
  __device__ bool owns(int j) const { return j % Threads == threadIdx.x % Threads; }

  __device__ double at(int i, int j) const {
    if (full) return values[Index(i) * n + j];
    return i == j ? exp(0.5 * values[i]) : 0;
  }

  // NaN if the diagonal is not positive.
  __device__ double log_diagonal(int i) const {
    const double value = full ? log(at(i, i)) : 0.5 * values[i];
    return value + taint(value);
  }

  __device__ double log_determinant() const {
    return group_total<Threads>(n, [&](int i) { return log_diagonal(i); });
  }

  // Raises the flag unless it is finite and lower triangular, with a positive diagonal.
  __device__ void inspect(int* flag) const {
    bool valid = true;
    for_own<Threads>(n, [&](int j) {
      valid &= isfinite(log_diagonal(j));
#pragma unroll 2
      for (int i = 0; full && i < n; ++i) valid &= i < j ? at(i, j) == 0 : isfinite(at(i, j));
    });
    if (!valid) raise_flag(flag);
  }

  // product = L x
  __device__ void multiply(const double* x, double* product) const {
#pragma unroll 1
    for (int i = 0; i < n; ++i) {
      const double total = group_total<Threads>(i + 1, [&](int j) { return at(i, j) * x[j]; });
      if (owns(i)) product[i] = total;
    }
  }

  // x = L^-1 x
  __device__ void solve(double* x) const {
    if (!full)
      return for_own<Threads>(n, [&](int j) { x[j] = standardise<double>(x[j], values[j]); });
#pragma unroll 1
    for (int i = 0; i < n; ++i) {
      const double total = group_total<Threads>(i, [&](int j) { return at(i, j) * x[j]; });
      if (owns(i)) x[i] = (x[i] - total) / at(i, i);
    }
  }

  // x = L^-T x
  __device__ void solve_transposed(double* x) const {
    if (!full) return solve(x);
#pragma unroll 1
    for (int i = n - 1; i >= 0; --i) {
      if (owns(i)) x[i] /= at(i, i);
      const double solved = __shfl_sync(kAllLanes, owns(i) ? x[i] : 0, i % Threads, Threads);
      for_own<Threads>(i, [&](int j) { x[j] -= at(i, j) * solved; });
    }
  }
};

// A sum of gradients for a vector, a factor, or the log variances that stand for one.
template <typename Real, int Threads>
struct Gradient {
  Real* values;  // null for a thread group that writes nothing
  int* flag;

  __device__ void add(Index place, double amount) const {
    const Real sum = Real(values[place] + amount);
    values[place] = sum + taint(sum);
    if (!isfinite(sum)) raise_flag(flag);
  }

  __device__ void clear(int n_rows, int n) const {
#pragma unroll 1
    for (Index i = 0; values && i < n_rows; ++i) {
      for_own<Threads>(n, [&](int j) { values[i * n + j] = 0; });
    }
  }

  __device__ void add_vector(Index start, int n, double scale, const double* x) const {
    if (values) for_own<Threads>(n, [&](int j) { add(start + j, scale * x[j]); });
  }

  // Adds the lower triangle of scale a b^T, and `by_logs` times the gradient of log det L.
  __device__ void add_outer(Index start, const Factor<Real, Threads>& factor, double scale,
                            const double* a, const double* b, double by_logs) const {
    const int n = factor.n;
    __syncwarp();
    if (values && !factor.full) {
      for_own<Threads>(n, [&](int j) {
        add(start + j, 0.5 * (scale * a[j] * factor.at(j, j) * b[j] + by_logs));
      });
    }
#pragma unroll 1
    for (int i = 0; values && factor.full && i < n; ++i) {
      for_own<Threads>(i + 1, [&](int j) {
        add(start + Index(i) * n + j,
            scale * a[i] * b[j] + (i == j ? by_logs / factor.at(i, i) : 0));
      });
    }
    __syncwarp();
  }
};
