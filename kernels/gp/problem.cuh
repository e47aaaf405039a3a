// One GP's training data and prior.
//
// Targets are multiplied by the prior's scale and covariances by its square, which brings them near
// 1. A point whose y is NaN is dropped: it is independent of all the others and observed as zero.

#pragma once

#include "common/base.cuh"

struct Task {
#include "gpustats.gp._records:TASK"
};

// Places in a row of priors. A gradient has the same, with the value in place of the scale.
#include "gpustats.gp._records:HYPERPARAMETERS"
#include "gpustats.gp._records:MEAN"
#include "gpustats.gp._records:NOISE"
#include "gpustats.gp._records:SCALE"

// The parameters of every kernel that evaluates a covariance start with these.
#define GP_PARAMETERS                                                         \
  const Stored *__restrict__ x,               /* (rows, D) */                 \
      const Stored *__restrict__ y,           /* (rows, n_outputs) or null */ \
      const double *__restrict__ point_noise, /* like y, or null */           \
      const double *__restrict__ priors,      /* (priors, 3 + kSize) */       \
      const Task *__restrict__ tasks, Index n_outputs, int *flag

#define GP_TRAINING_OF(task) \
  Training<Stored, Real, D, Covariance>(x, y, point_noise, priors, task, n_outputs)

// Up to this many columns, or length scales, are kept in registers.
constexpr int kFewColumns = 16;

// N values of type T, read from an array of Source: once if they are few, and else when needed.
template <typename T, int N, typename Source = T, bool Few = (N <= kFewColumns)>
struct Values {
  T values[N];

  __device__ explicit Values(const Source* source) {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = T(source[i]);
  }
  __device__ T operator[](int i) const { return values[N == 1 ? 0 : i]; }
};

template <typename T, int N, typename Source>
struct Values<T, N, Source, false> {
  const Source* values;

  __device__ explicit Values(const Source* source) : values(source) {}
  __device__ T operator[](int i) const { return T(values[i]); }
};

template <typename Stored, int D>
__device__ bool is_finite(const Stored* point) {
  bool finite = true;
#pragma unroll(D <= kFewColumns ? D : 4)
  for (int d = 0; d < D; ++d) finite &= isfinite(point[d]);
  return finite;
}

// Whether a pivot is more than the rounding errors that a factorisation of that size gathers.
template <typename Real>
__device__ bool is_sound(Real pivot, Real diagonal, int n_points) {
  return pivot > min(max(n_points, 8), 512) * Limits<Real>::kEpsilon * diagonal;
}

// A point's term of the log marginal likelihood, from its pivot and its squared whitened target.
__device__ inline double log_likelihood_term(double pivot, double squared, double scale) {
  return -0.5 * (squared + log(pivot / square(scale)) + kLog2Pi);
}

// What is added to the diagonal, as a share of it, until the matrix can be factored.
struct Jitter {
#include "gpustats.gp._records:JITTER"

  // Returns the log marginal likelihood that `attempt(jitter)` gives, and the jitter that it took.
  template <typename Attempt>
  __device__ Vector<double, 2> until_sound(Attempt attempt) const {
    double jitter = 0;
#pragma unroll 1
    for (int count = 1;; ++count) {
      const double value = attempt(jitter);
      if (!isnan(value) || count >= attempts) return {value, jitter};
      jitter = max(first, jitter * factor);
    }
  }
};

// Without y, these are points of the prior: all are seen, and have no noise.
template <typename Stored, typename Real, int D, typename Covariance>
struct Training {
  using Point = Values<Stored, D>;
  static constexpr int kWidth = kHyperparameters + Covariance::kSize;

  const Stored* x;
  const Stored* y;
  const double* point_noise;
  const double* prior;
  Index stride;
  int n_points;
  Covariance covariance;

  __device__ Training(const Stored* all_x, const Stored* all_y, const double* all_noise,
                      const double* priors, const Task& task, Index n_outputs)
      : x(all_x + task.first_point * D),
        y(all_y ? all_y + task.first_target : nullptr),
        point_noise(all_noise ? all_noise + task.first_noise : nullptr),
        prior(priors + task.prior * kWidth),
        stride(n_outputs),
        n_points(task.n_points),
        covariance(prior + kHyperparameters, square(prior[kScale])) {}

  __device__ Point point(int i) const { return Point(x + Index(i) * D); }
  __device__ bool sees(int i) const { return i < n_points && !(y && isnan(y[i * stride])); }

  __device__ Real target(int i, int output = 0) const {
    return sees(i) ? Real((y[i * stride + output] - prior[kMean]) * prior[kScale]) : 0;
  }

  __device__ Real diagonal(int i, double jitter) const {
    if (!sees(i)) return 1;
    const double noise = y ? prior[kNoise] + (point_noise ? point_noise[i * stride] : 0) : 0;
    const Point own = point(i);
    return covariance.value(own, own, true) * (1 + jitter) + noise * square(prior[kScale]);
  }

  __device__ bool is_valid(int i, int output = 0) const {
    if (i >= n_points) return true;
    const double noise = point_noise ? point_noise[i * stride] : 0;
    return noise >= 0 && isfinite(noise) && !(y && isinf(y[i * stride + output])) &&
           is_finite<Stored, D>(x + Index(i) * D);
  }
};
