// Sums and products of compiled correlations. Reference: gp._reference.covariances.
//
// Each is made from its kSize hyperparameters and a factor, and has
//   value(a, b, same)                       k(a, b); `same` says that they are one observation
//   add_gradient(a, b, same, weight, sums)  sums[i] += weight * dk / dlog(hyperparameter i)
//   slope(a, b, same, column)               dk / da[column]
// Length scales and periods come as their inverses. kCost is about the instructions for a value.
//
// gp._cuda.correlations writes a correlation with the same members, but it takes no factor, and its
// add_gradient returns its value.

#pragma once

#include "compiler/integrals.cuh"
#include "gp/problem.cuh"

struct AllColumns {
  __device__ static int at(int i) { return i; }
};

template <int... Chosen>
struct SomeColumns {
  __device__ static int at(int i) {
    constexpr int kChosen[] = {Chosen...};
    return kChosen[i];
  }
};

// The float64 form has no branches, so the many copies of it in a kernel compile quickly.
template <typename Real>
__device__ Real exp2_without_branches(Real x) {
  return exp2_of_negative(sizeof(Real) == 8 && x > 1024 ? 1024 : x);
}

// The sine and the cosine. Whole half turns come off in float64, so that a phase survives any
// number of them.
template <typename Real>
__device__ Vector<Real, 2> sine_and_cosine(double angle) {
  const double halves = angle * (1 / kPi), whole = rint(halves);
  const Real sign = rint(0.5 * whole) == 0.5 * whole ? 1 : -1;
  Real sine, cosine;
  if constexpr (sizeof(Real) == 4) {
    sincospif(float(halves - whole), &sine, &cosine);
  } else {
    sincospi(halves - whole, &sine, &cosine);
  }
  return {sign * sine, sign * cosine};
}

template <typename Real, typename Correlation>
struct Scaled {
  static constexpr int kSize = 1 + Correlation::kSize, kCost = Correlation::kCost;
  Real variance;
  Correlation correlation;

  __device__ Scaled(const double* own, double factor)
      : variance(own[0] * factor), correlation(own + 1) {}

  __device__ static double magnitude(const double* own) { return own[0]; }

  template <typename Point>
  __device__ Real value(const Point& a, const Point& b, bool same) const {
    return variance * correlation.value(a, b, same);
  }

  template <typename Point>
  __device__ void add_gradient(const Point& a, const Point& b, bool same, Real weight,
                               Real* sums) const {
    weight *= variance;
    sums[0] += weight * correlation.add_gradient(a, b, same, weight, sums + 1);
  }

  template <typename Point>
  __device__ Real slope(const Point& a, const Point& b, bool same, int column) const {
    return variance * correlation.slope(a, b, same, column);
  }
};

template <typename Real, typename Left, typename Right>
struct Plus {
  static constexpr int kSize = Left::kSize + Right::kSize, kCost = Left::kCost + Right::kCost;
  Left left;
  Right right;

  __device__ Plus(const double* own, double factor)
      : left(own, factor), right(own + Left::kSize, factor) {}

  __device__ static double magnitude(const double* own) {
    return Left::magnitude(own) + Right::magnitude(own + Left::kSize);
  }

  template <typename Point>
  __device__ Real value(const Point& a, const Point& b, bool same) const {
    return left.value(a, b, same) + right.value(a, b, same);
  }

  template <typename Point>
  __device__ void add_gradient(const Point& a, const Point& b, bool same, Real weight,
                               Real* sums) const {
    left.add_gradient(a, b, same, weight, sums);
    right.add_gradient(a, b, same, weight, sums + Left::kSize);
  }

  template <typename Point>
  __device__ Real slope(const Point& a, const Point& b, bool same, int column) const {
    return left.slope(a, b, same, column) + right.slope(a, b, same, column);
  }
};

// The left side is brought to a size of 1, so that neither leaves the range of float32.
template <typename Real, typename Left, typename Right>
struct Times {
  static constexpr int kSize = Left::kSize + Right::kSize, kCost = Left::kCost + Right::kCost;
  Left left;
  Right right;

  __device__ Times(const double* own, double factor)
      : left(own, 1 / Left::magnitude(own)),
        right(own + Left::kSize, factor * Left::magnitude(own)) {}

  __device__ static double magnitude(const double* own) {
    return Left::magnitude(own) * Right::magnitude(own + Left::kSize);
  }

  template <typename Point>
  __device__ Real value(const Point& a, const Point& b, bool same) const {
    return left.value(a, b, same) * right.value(a, b, same);
  }

  template <typename Point>
  __device__ void add_gradient(const Point& a, const Point& b, bool same, Real weight,
                               Real* sums) const {
    left.add_gradient(a, b, same, weight * right.value(a, b, same), sums);
    right.add_gradient(a, b, same, weight * left.value(a, b, same), sums + Left::kSize);
  }

  template <typename Point>
  __device__ Real slope(const Point& a, const Point& b, bool same, int column) const {
    return left.slope(a, b, same, column) * right.value(a, b, same) +
           left.value(a, b, same) * right.slope(a, b, same, column);
  }
};
