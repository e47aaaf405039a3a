// One thread's part of the gradient of a log marginal likelihood, the sum over pairs of points of
//   (alpha alpha^T - K^-1) / 2 * dK / dlog(hyperparameter),   where alpha = K^-1 (y - mean).

#pragma once

#include "common/block.cuh"
#include "gp/covariances.cuh"

template <typename Real, typename Covariance>
struct Gradient {
  Real sums[Covariance::kSize] = {};
  Real trace = 0;

  // For a pair in the lower triangle, with its entry of alpha alpha^T - K^-1.
  template <typename Point>
  __device__ void add(const Covariance& covariance, const Point& a, const Point& b, bool same,
                      Real entry, double jitter) {
    if (same) trace += entry;
    covariance.add_gradient(a, b, same, same ? entry * Real(0.5 + 0.5 * jitter) : entry, sums);
  }

  // Writes the block's sums. `alpha` is this thread's share of the sum of alpha, and a `value` of
  // NaN marks a failure. The whole block calls this.
  __device__ void store(const double* prior, double alpha, double value, double* out,
                        int* flag) const {
    const auto put = [&](int place, double own) {
      const double total = block_reduce(own, Sum());
      if (threadIdx.x == 0) out[place] = isnan(value) ? value : total;
      if (!isfinite(total)) raise_flag(flag);
    };
    if (threadIdx.x == 0) out[kScale] = value;
    put(kNoise, 0.5 * trace * prior[kNoise] * square(prior[kScale]));
    put(kMean, alpha * prior[kScale]);
#pragma unroll(Covariance::kSize <= 3 * kFewColumns ? Covariance::kSize : 1)
    for (int i = 0; i < Covariance::kSize; ++i) put(kHyperparameters + i, sums[i]);
  }
};
