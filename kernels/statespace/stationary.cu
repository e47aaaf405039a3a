// The stationary mean and covariance of some of the states, and the derivatives through them.
//
// They solve m = A m + c and P = A P A' + Q, by doubling: each round adds as many terms of the
// series as there were. A row of entries has A, c and Q from `first` on, and the initial mean and
// covariance of all `size` states from `initial` on. A transition that does not die away gives NaN.
//
// Launch: a block for each model or task, in a grid-stride loop.
// Reference: _statespace._reference.stationary.

#include "common/workspace.cuh"
#include "gpustats._statespace.records:MOST_DOUBLINGS"
#include "gpustats._statespace.records:VANISHED"
#include "statespace/system.cuh"

// All threads of the block call each method. `sums` has the vector, and then the matrix.
struct Doubling {
  int n;
  double *power, *sums, *scratch;

  __device__ Doubling(double* memory, int n)
      : n(n), power(memory), sums(power + n * n), scratch(sums + n + n * n) {}

  template <typename Visit>
  __device__ void each(int n_rows, Visit visit) const {
    for (int at = threadIdx.x; at < n_rows * n; at += blockDim.x) visit(at / n, at % n, at);
    __syncthreads();
  }

  template <typename Term>
  __device__ double sum(Term term) const {
    double total = 0;
    for (int l = 0; l < n; ++l) total += term(l);
    return total;
  }

  // Returns whether the series has converged.
  __device__ bool solve() const {
    for (int round = 0; round < kMostDoublings; ++round) {
      bool is_left = false;
      each(n, [&](int, int, int at) { is_left |= !(fabs(power[at]) < kVanished); });
      if (!__syncthreads_or(is_left)) return true;
      each(n + 1, [&](int i, int j, int at) {
        scratch[at] = sum([&](int l) { return sums[i * n + l] * power[j * n + l]; });
      });
      each(n + 1, [&](int i, int j, int at) {
        sums[at] +=
            i == 0 ? scratch[j]
                   : sum([&](int l) { return power[(i - 1) * n + l] * scratch[(1 + l) * n + j]; });
      });
      each(n, [&](int i, int j, int at) {
        scratch[at] = sum([&](int l) { return power[i * n + l] * power[l * n + j]; });
      });
      each(n, [&](int, int, int at) { power[at] = scratch[at]; });
    }
    return false;
  }
};

// Where row i and column j of `sums` are in the initial mean and covariance.
__device__ inline Index initial_place(const Index* states, Index size, int i, int j) {
  return (i == 0 ? 0 : 1 + states[i - 1]) * size + states[j];
}

template <bool OnChip>
__global__ void stationary(double* fixed,                     // (count, width)
                           const Index* __restrict__ states,  // (n,)
                           Index count, Index width, Index first, Index initial, Index size,
                           Index n, unsigned char* buffer, Index block_bytes) {
  const Doubling series(block_workspace<double, OnChip>(buffer, block_bytes), n);
  for (Index model = blockIdx.x; model < count; model += gridDim.x) {
    double* entries = fixed + model * width;
    series.each(2 * n + 1, [&](int, int, int at) { series.power[at] = entries[first + at]; });
    const bool is_solved = series.solve();
    series.each(n + 1, [&](int i, int j, int at) {
      entries[initial + initial_place(states, size, i, j)] =
          is_solved ? series.sums[at] : not_a_number<double>();
    });
  }
}

// The same series with A transposed takes the derivatives by m and P to those by c and Q.
template <bool OnChip>
__global__ void through_stationary(const Task* __restrict__ tasks,
                                   const double* __restrict__ fixed,  // (models, width)
                                   double* totals,                    // (count, kEnd + width)
                                   const Index* __restrict__ states,  // (n,)
                                   Index count, Index width, Index first, Index initial, Index size,
                                   Index n, unsigned char* buffer, Index block_bytes) {
  const Doubling series(block_workspace<double, OnChip>(buffer, block_bytes), n);
  for (Index number = blockIdx.x; number < count; number += gridDim.x) {
    const double* entries = fixed + tasks[number].model * width;
    const double *transition = entries + first, *sums = series.sums;
    double* slopes = totals + number * (kEnd + width) + kEnd;
    const auto place = [&](int i, int j) { return initial + initial_place(states, size, i, j); };
    series.each(n + 1, [&](int i, int j, int at) {
      if (i < n) series.power[at] = transition[j * n + i];
      series.sums[at] = slopes[place(i, j)];
    });
    series.solve();
    series.each(n + 1, [&](int i, int j, int at) {
      slopes[first + n * n + at] = sums[at];
      if (i == n) return;
      series.scratch[at] =
          series.sum([&](int l) { return sums[(1 + i) * n + l] * transition[l * n + j]; });
    });
    series.each(n, [&](int i, int j, int at) {
      const auto term = [&](int l) { return series.scratch[i * n + l] * entries[place(1 + l, j)]; };
      slopes[first + at] = sums[i] * entries[place(0, j)] + 2 * series.sum(term);
    });
  }
}
