// A chain's stationary distribution, by the elimination of Grassmann, Taksar and Heyman, which
// subtracts nothing. The whole block calls each method. Reference: _latent.stationary.

#pragma once

#include "fitting/coordinates.cuh"
#include "gpustats._latent.stationary:LEAK"
#include "latent/pass.cuh"

struct Stationary {
  int n;
  const double* units;  // (n, 2, n): each state's log probabilities of moving, and those themselves
  double* scratch;      // (n + 2, n)
  double* shares = scratch + n * n;
  double* worth = shares + n;

  __device__ double move(int i, int j) const { return units[(2 * i + 1) * n + j]; }

  // Takes the states out from the last on, and sends their visitors on to those that are left.
  __device__ void find_shares() const {
    for_entries(n, n, [&](int i, int j) { at(i, j) = move(i, j) + kLeak / n; });
#pragma unroll 1
    for (int k = n - 1; k > 0; --k) {
      const double leaving = sum_of(0, k, [&](int j) { return at(k, j); });
      for_entries(k, k, [&](int i, int j) { at(i, j) += at(i, k) / leaving * at(k, j); });
      if (threadIdx.x == 0) at(k, k) = leaving;
    }
    if (threadIdx.x == 0) {
      shares[0] = 1;
      for (int k = 1; k < n; ++k) {
        shares[k] = sum_of(0, k, [&](int i) { return shares[i] * at(i, k); }) / at(k, k);
      }
      const double total = sum_of(0, n, [&](int k) { return shares[k]; });
      for (int k = 0; k < n; ++k) shares[k] /= total;
    }
    __syncthreads();
  }

  // What a move into each state does to the log probability of the sequences' first states, whose
  // counts are `openings`. Only the differences between states have a meaning.
  __device__ void find_worth(const double* openings) const {
    if (threadIdx.x == 0) {
      const double total = sum_of(0, n, [&](int k) { return openings[k]; });
      for (int k = 0; k < n; ++k) worth[k] = openings[k] / shares[k] - total;
      for (int k = n - 1; k > 0; --k) {
        for (int i = 0; i < k; ++i) worth[i] += at(i, k) / at(k, k) * worth[k];
      }
      worth[0] = 0;
      for (int k = 1; k < n; ++k) {
        worth[k] = (worth[k] + sum_of(0, k, [&](int j) { return at(k, j) * worth[j]; })) / at(k, k);
      }
    }
    __syncthreads();
  }

 private:
  __device__ double& at(int i, int j) const { return scratch[i * n + j]; }
};
