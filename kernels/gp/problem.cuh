// One member's training data and prior. Matrices are in units of the prior variance.
//
// A point whose y is NaN is dropped: it is independent of all the others and observed as zero.

#pragma once

#include "common/base.cuh"

// Every GP kernel's parameters start with these.
#define GP_TRAINING_PARAMETERS                                                                    \
  const Real *__restrict__ x, Index x_step,                           /* (members or 1, N, D) */  \
      const Real *__restrict__ y, Index y_step,                       /* (members or 1, N) */     \
      const double *__restrict__ prior, Index prior_step,             /* (members or 1, 3 + D) */ \
      const double *__restrict__ point_noise, Index point_noise_step, /* like y, or null */       \
      Index n_points, Index n_dims

#define GP_TRAINING_OF(member)                                                                  \
  Training<Real> {                                                                              \
    x + (member) * x_step * n_points * n_dims, y + (member) * y_step *n_points,                 \
        prior + (member) * prior_step * (3 + n_dims),                                           \
        point_noise ? point_noise + (member) * point_noise_step * n_points : nullptr, n_points, \
        n_dims                                                                                  \
  }

// The RBF correlation at a squared distance in length scales.
template <typename Real>
__device__ Real rbf(Real squared_distance) {
  return exp2_of_negative(Real(-0.5 * kLog2E) * squared_distance);
}

template <typename Real>
struct Training {
  const Real* x;
  const Real* y;
  const double* prior;
  const double* point_noise;
  Index n_points, n_dims;

  __device__ double variance() const { return prior[0]; }
  __device__ double mean() const { return prior[2]; }
  __device__ Real inverse_lengthscale(Index d) const { return Real(prior[3 + d]); }

  __device__ const Real* point(Index i) const { return x + i * n_dims; }
  __device__ bool sees(Index i) const { return !isnan(y[i]); }
  __device__ Real target(Index i) const { return sees(i) ? Real(y[i] - mean()) : 0; }

  __device__ double diagonal(Index i, double jitter) const {
    return 1 + jitter + (prior[1] + (point_noise ? point_noise[i] : 0)) / variance();
  }

  // Whether a pivot is more than the rounding error of the diagonal entry that it came from.
  __device__ static bool is_sound(Real pivot, Real diagonal) {
    return pivot > 8 * Limits<Real>::kEpsilon * diagonal;
  }

  // Differences come first, so that points far from zero lose nothing.
  __device__ Real correlation(const Real* a, const Real* b) const {
    Real distance = 0;
    for (Index d = 0; d < n_dims; ++d) distance += square((a[d] - b[d]) * inverse_lengthscale(d));
    return rbf(distance);
  }

  __device__ bool is_finite(const Real* point) const {
    bool finite = true;
    for (Index d = 0; d < n_dims; ++d) finite &= isfinite(point[d]);
    return finite;
  }

  __device__ bool is_valid(Index i) const {
    const bool noise = !point_noise || (point_noise[i] >= 0 && isfinite(point_noise[i]));
    return noise && !isinf(y[i]) && is_finite(point(i));
  }

  // Point i's term of the log marginal likelihood, from its pivot and its squared whitened y.
  __device__ double log_likelihood_term(double pivot, double squared) const {
    return -0.5 * (squared / variance() + log(pivot * variance()) + kLog2Pi);
  }

  // From the posterior's shift of the mean, and the share of the prior variance that is left.
  __device__ void store_posterior(double shift, double left, bool factored, Real& mean_out,
                                  Real& variance_out) const {
    const Real nan = not_a_number<Real>();
    mean_out = factored ? Real(mean() + shift) : nan;
    variance_out = factored ? Real(variance() * (left < 0 ? 0 : left)) : nan;
  }
};
