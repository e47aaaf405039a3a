// The records that the mixture kernels share with the host, and the layout of a member's
// parameters.

#pragma once

#include "gaussian/whitening.cuh"

enum PrecisionPath : Index {
#include "gpustats.mixture._records:PrecisionPath"
};
enum Stop : Index {
#include "gpustats._fitting.stopping:Stop"
};
enum Mode : Index {
#include "gpustats.mixture._records:Mode"
};

#include "gpustats.mixture._records:EMPTY_COUNT"
#include "gpustats.mixture._records:LOST_VARIANCE"
#include "gpustats.mixture._records:NEGLIGIBLE_SHARE"
#include "gpustats.mixture._records:TIED_LOG_JOINTS"
#include "gpustats.mixture._records:TRUSTED_GROWTH"
#include "gpustats.mixture._records:TRUSTED_REACH"

// A mean square less the square of the mean. A variance that is lost in rounding is zero.
__device__ inline double about_mean(double second, double square_of_mean, bool is_variance) {
  const double central = second - square_of_mean;
  return is_variance && central < kLostVariance * second ? 0 : central;
}

// Whether a pivot of Cholesky's method stands clear of the rounding in its diagonal entry.
__device__ inline bool is_pivot(double pivot, double variance) {
  return pivot > 8 * Limits<double>::kEpsilon * variance;
}

struct Member {
#include "gpustats.mixture._records:MEMBER"

  // Whether its next pass is the kind that this launch makes.
  __device__ bool waits() const { return path == launched; }
};

struct IterationRule {
#include "gpustats.mixture._records:IterationRule"
};

struct ParameterLayout {
#include "gpustats.mixture._records:LAYOUT"

  __device__ constexpr bool tied() const { return pooled && !diagonal; }
  __device__ constexpr Index n_matrices() const { return tied() ? 1 : n_components; }
  __device__ constexpr Index matrix_size() const { return diagonal ? n_dims : n_dims * n_dims; }

  // One component's statistics: a share of the log-likelihood, then its moments.
  __device__ constexpr Index sums_width() const { return 1 + moment_count(n_dims, diagonal); }
  __device__ constexpr Index sums_size() const { return n_components * sums_width(); }

  __device__ constexpr Index size() const {
    return n_components * (n_dims + 2) + 3 * n_matrices() * matrix_size() + 1 + 2 * n_dims;
  }
};

// The parameters of one member.
struct Mixture : ParameterLayout {
  double* values;

  __device__ Mixture(ParameterLayout layout, double* all, Index slot = 0)
      : ParameterLayout(layout), values(all + slot * layout.size()) {}

  __device__ double& log_weight(Index k) const { return values[k]; }
  __device__ double* mean(Index k) const { return values + n_components + k * n_dims; }
  __device__ double* covariance(Index k) const { return matrix(0, k); }
  __device__ double* factor(Index k) const { return matrix(1, k); }
  __device__ double* whitener(Index k) const { return matrix(2, k); }
  __device__ double& offset(Index k) const { return matrix(3, 0)[k]; }
  __device__ double& shift() const { return offset(n_components); }
  __device__ double* centre() const { return &shift() + 1; }
  __device__ double* scale() const { return centre() + n_dims; }

  // Whether row i of a full whitener magnifies the errors in a row more than float32 can afford.
  __device__ bool amplifies(Index k, int i) const {
    return squared_amplification(k, i) > square(2 * kTrustedGrowth);
  }

  __device__ double squared_amplification(Index k, int i) const {
    const int n = n_dims;
    double amplified = 0;
#pragma unroll 8
    for (int j = 0; j < n; ++j)
      amplified += square(whitener(k)[i * n + j]) * covariance(k)[j * n + j];
    return amplified;
  }

 private:
  __device__ double* matrix(int section, Index k) const {
    return mean(n_components) + (section * n_matrices() + (tied() ? 0 : k)) * matrix_size();
  }
};
