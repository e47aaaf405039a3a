// Covariance functions, which nest into any expression. Reference: gp._reference.covariances.
//
// Each is made from its kSize hyperparameters and a factor, and has
//   value(a, b, same)                       k(a, b); `same` says that they are one observation
//   add_gradient(a, b, same, weight, sums)  sums[i] += weight * dk / dlog(hyperparameter i)
//   slope(a, b, same, column)               dk / da[column]
// Length scales and periods come as their inverses. kCost is about the instructions for a value.

#pragma once

#include "gp/problem.cuh"

template <int D>
struct AllColumns {
  static constexpr int kCount = D;
  __device__ static int at(int i) { return i; }
};

template <int... Chosen>
struct SomeColumns {
  static constexpr int kCount = sizeof...(Chosen);
  __device__ static int at(int i) {
    constexpr int kChosen[] = {Chosen...};
    return kChosen[i];
  }
};

// Calls `visit(i, column)` for each of the columns.
template <typename Columns, typename Visit>
__device__ __forceinline__ void for_each_of(Visit visit) {
#pragma unroll(Columns::kCount <= kFewColumns ? Columns::kCount : 4)
  for (int i = 0; i < Columns::kCount; ++i) visit(i, Columns::at(i));
}

template <typename Real>
__device__ Real decay_by(Real x, double rate) {
  return exp2_of_negative(Real(-rate * kLog2E) * x);
}

// Keeps a correlation of zero times a power of the distance zero.
template <typename Real>
__device__ Real capped(Real squared_distance) {
  return min(squared_distance, Real(1e30));
}

// A correlation as a function of the squared distance s, and -2 times its derivative.
template <typename Real>
struct Profile {
  Real value, decay;
  Real extra;  // the derivative by the log of the shape's own hyperparameter
};

template <typename Real>
struct Rbf {
  static constexpr int kSize = 0, kCost = 3;
  __device__ explicit Rbf(const double*) {}
  __device__ Profile<Real> at(Real s) const {
    const Real value = decay_by(s, 0.5);
    return {value, value};
  }
};

template <typename Real, int TwiceNu>
struct Matern {
  static constexpr int kSize = 0, kCost = 16;
  __device__ explicit Matern(const double*) {}
  __device__ Profile<Real> at(Real s) const {
    const Real r = sqrt(TwiceNu * capped(s)), tail = decay_by(r, 1);
    if constexpr (TwiceNu == 1) return {tail, r > 0 ? tail / r : 0};
    if constexpr (TwiceNu == 3) return {(1 + r) * tail, 3 * tail};
    return {(1 + r + r * r * Real(1. / 3)) * tail, Real(5. / 3) * (1 + r) * tail};
  }
};

template <typename Real>
struct RationalQuadratic {
  static constexpr int kSize = 1, kCost = 32;
  Real alpha, half_inverse;
  __device__ explicit RationalQuadratic(const double* own)
      : alpha(own[0]), half_inverse(0.5 / own[0]) {}
  __device__ Profile<Real> at(Real s) const {
    s = capped(s);
    const Real q = s * half_inverse, power = alpha * log1p(q);
    const Real value = decay_by(power, 1), decay = value / (1 + q);
    return {value, decay, Real(0.5) * s * decay - power * value};
  }
};

// What every covariance but a sum or a product starts with.
template <typename Real>
struct Scaled {
  Real variance;
  __device__ Scaled(const double* own, double factor) : variance(own[0] * factor) {}
  __device__ static double magnitude(const double* own) { return own[0]; }
};

// Differences come first, so that points far from zero lose nothing.
template <typename Real, typename Shape, typename Columns, int Scales>
struct Radial : Scaled<Real> {
  static constexpr int kSize = 1 + Scales + Shape::kSize;
  static constexpr int kCost = 3 * Columns::kCount + Shape::kCost;
  Values<Real, Scales, double> scales;
  Shape shape;

  __device__ Radial(const double* own, double factor)
      : Scaled<Real>(own, factor), scales(own + 1), shape(own + 1 + Scales) {}

  template <typename Point>
  __device__ Real squared_step(const Point& a, const Point& b, int i, int column) const {
    return square(Real(a[column] - b[column]) * scales[i]);
  }

  template <typename Point>
  __device__ Real squared_distance(const Point& a, const Point& b) const {
    Real total = 0;
    for_each_of<Columns>([&](int i, int c) { total += squared_step(a, b, i, c); });
    return total;
  }

  template <typename Point>
  __device__ Real value(const Point& a, const Point& b, bool) const {
    return this->variance * shape.at(squared_distance(a, b)).value;
  }

  template <typename Point>
  __device__ void add_gradient(const Point& a, const Point& b, bool, Real weight,
                               Real* sums) const {
    const Real distance = squared_distance(a, b);
    const Profile<Real> profile = shape.at(distance);
    weight *= this->variance;
    sums[0] += weight * profile.value;
    if constexpr (Shape::kSize > 0) sums[1 + Scales] += weight * profile.extra;
    weight *= profile.decay;
    if constexpr (Scales == 1) {
      sums[1] += weight * capped(distance);
    } else {
      for_each_of<Columns>(
          [&](int i, int c) { sums[1 + i] += weight * capped(squared_step(a, b, i, c)); });
    }
  }

  template <typename Point>
  __device__ Real slope(const Point& a, const Point& b, bool, int column) const {
    Real along = 0;
    for_each_of<Columns>([&](int i, int c) {
      if (c == column) along = Real(b[c] - a[c]) * scales[i] * scales[i];
    });
    return this->variance * shape.at(squared_distance(a, b)).decay * along;
  }
};

template <typename Real, typename Columns, int Scales, int Periods>
struct Periodic : Scaled<Real> {
  static constexpr int kSize = 1 + Scales + Periods, kCost = 32 * Columns::kCount;
  static constexpr Real kPi = 3.14159265358979323846;
  Values<Real, Scales, double> scales;
  Values<double, Periods> frequencies;

  __device__ Periodic(const double* own, double factor)
      : Scaled<Real>(own, factor), scales(own + 1), frequencies(own + 1 + Scales) {}

  struct Phase {
    Real cycles, sine, cosine;  // the last two over the length scale, and right but for one sign
  };

  // Whole cycles come off in float64, so that the phase survives any number of them.
  template <typename Point>
  __device__ Phase phase(const Point& a, const Point& b, int i, int column) const {
    const double cycles = (double(a[column]) - b[column]) * frequencies[i];
    Real sine, cosine;
    if constexpr (sizeof(Real) == 4) {
      sincospif(float(cycles - rint(cycles)), &sine, &cosine);
    } else {
      sincospi(cycles - rint(cycles), &sine, &cosine);
    }
    return {Real(cycles), sine * scales[i], cosine * scales[i]};
  }

  template <typename Point>
  __device__ Real value(const Point& a, const Point& b, bool) const {
    Real total = 0;
    for_each_of<Columns>([&](int i, int c) { total += square(phase(a, b, i, c).sine); });
    return this->variance * decay_by(total, 2);
  }

  template <typename Point>
  __device__ void add_gradient(const Point& a, const Point& b, bool, Real weight,
                               Real* sums) const {
    weight *= value(a, b, false);
    sums[0] += weight;
    for_each_of<Columns>([&](int i, int c) {
      const Phase own = phase(a, b, i, c);
      const Real common = 4 * weight * own.sine;
      sums[1 + i % Scales] += common * own.sine;
      sums[1 + Scales + i % Periods] += common * own.cosine * kPi * own.cycles;
    });
  }

  template <typename Point>
  __device__ Real slope(const Point& a, const Point& b, bool, int column) const {
    Real along = 0;
    for_each_of<Columns>([&](int i, int c) {
      const Phase own = phase(a, b, i, c);
      if (c == column) along = -4 * kPi * Real(frequencies[i]) * own.sine * own.cosine;
    });
    return value(a, b, false) * along;
  }
};

template <typename Real, typename Columns, int Scales>
struct Linear : Scaled<Real> {
  static constexpr int kSize = 1 + Scales, kCost = 3 * Columns::kCount;
  Values<Real, Scales, double> scales;

  __device__ Linear(const double* own, double factor)
      : Scaled<Real>(own, factor), scales(own + 1) {}

  template <typename Point>
  __device__ Real term(const Point& a, const Point& b, int i, int column) const {
    return (Real(a[column]) * scales[i]) * (Real(b[column]) * scales[i]);
  }

  template <typename Point>
  __device__ Real value(const Point& a, const Point& b, bool) const {
    Real total = 0;
    for_each_of<Columns>([&](int i, int c) { total += term(a, b, i, c); });
    return this->variance * total;
  }

  template <typename Point>
  __device__ void add_gradient(const Point& a, const Point& b, bool, Real weight,
                               Real* sums) const {
    sums[0] += weight * value(a, b, false);
    weight *= -2 * this->variance;
    for_each_of<Columns>([&](int i, int c) { sums[1 + i % Scales] += weight * term(a, b, i, c); });
  }

  template <typename Point>
  __device__ Real slope(const Point&, const Point& b, bool, int column) const {
    Real along = 0;
    for_each_of<Columns>([&](int i, int c) {
      if (c == column) along = Real(b[c]) * scales[i] * scales[i];
    });
    return this->variance * along;
  }
};

// A constant, or white noise.
template <typename Real, bool White>
struct Flat : Scaled<Real> {
  static constexpr int kSize = 1, kCost = 1;
  __device__ Flat(const double* own, double factor) : Scaled<Real>(own, factor) {}

  template <typename Point>
  __device__ Real value(const Point&, const Point&, bool same) const {
    return same || !White ? this->variance : 0;
  }

  template <typename Point>
  __device__ void add_gradient(const Point& a, const Point& b, bool same, Real weight,
                               Real* sums) const {
    sums[0] += weight * value(a, b, same);
  }

  template <typename Point>
  __device__ Real slope(const Point&, const Point&, bool, int) const {
    return 0;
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
