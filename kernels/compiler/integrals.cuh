// Cumulative distribution functions, for compiled models. The long ones are not inlined, since a
// search for a quantile calls them many times.
//
// Reference: SciPy's functions of the same names, and _compiler.special.

#pragma once

#include "compiler/special.cuh"

template <typename T>
__device__ T ndtr(T x) {
  return T(0.5) * erfc(T(-0.70710678118654752440) * x);
}

// Below where erfc would underflow, by the asymptotic series.
template <typename T>
__device__ __noinline__ T log_ndtr(T x) {
  if (x > 0) return log1p(-ndtr(-x));
  if (!(x < (sizeof(T) == 4 ? -10 : -30))) return log(ndtr(x));
  const T y = 1 / square(x);
  T series = 0;
  for (int odd = 15; odd > 0; odd -= 2) series = -odd * y * (1 + series);
  return log1p(series) - log(-x) - T(0.5) * (square(x) + T(kLog2Pi));
}

// The inverse of log_ndtr. That is concave, so Newton's method closes in from any start.
template <typename T>
__device__ __noinline__ T ndtri_exp(T y) {
  const bool upper = y > T(-kLn2);
  y = upper ? log(-expm1(y)) : y;
  T x = -sqrt(maximum(-2 * y - log(-2 * y) - T(kLog2Pi), T(0)));
  if (isinf(y)) x = -infinity<T>();
  for (int round = 0; round < 12 && isfinite(x); ++round) {
    const T reached = log_ndtr(x);
    const T slope = x < -30 ? -x - 1 / x : exp(T(-0.5) * (square(x) + T(kLog2Pi)) - reached);
    const T step = (y - reached) / slope;
    x += step;
    if (!(square(step) > T(0.01) * Limits<T>::kEpsilon * square(x))) break;
  }
  return upper ? -x : x;
}

// Near the mean, a series or a fraction takes a few times the root of its largest parameter.
constexpr int kMostTerms = 1 << 22;

// 1 / (b(0) + a(1) / (b(1) + a(2) / ...)) by Lentz's method. `term(k)` gives {a(k), b(k)}.
template <typename Term>
__device__ double continued_fraction(Term term) {
  const auto nonzero = [](double x) { return fabs(x) < 1e-300 ? 1e-300 : x; };
  double value = nonzero(term(0)[1]), above = value, below = 0;
  for (int k = 1; k < kMostTerms; ++k) {
    const Vector<double, 2> own = term(k);
    above = nonzero(own[1] + own[0] / above);
    below = 1 / nonzero(own[1] + own[0] * below);
    value *= above * below;
    if (!(fabs(above * below - 1) > 2 * Limits<double>::kEpsilon)) return 1 / value;
  }
  return not_a_number<double>();
}

template <bool Upper>
__device__ __noinline__ double incomplete_gamma(double a, double x) {
  if (!(a >= 0 && x >= 0) || (a == 0 && x == 0)) return not_a_number<double>();
  if (a == 0 || isinf(x)) return !Upper;
  if (x == 0 || isinf(a)) return Upper;
  const double poisson = exp(-stirling_rest(a) - deviance(a, x, a - x));
  if (x >= a + 1) {
    const auto term = [=](int k) { return Vector<double, 2>{k * (a - k), (x - a) + (2 * k + 1)}; };
    const double upper = poisson == 0 ? 0 : a * poisson * continued_fraction(term);
    return Upper ? upper : 1 - upper;
  }
  double term = poisson, lower = poisson;
  for (int k = 1; term > Limits<double>::kEpsilon * lower / 64; ++k) {
    if (k == kMostTerms) return not_a_number<double>();
    lower += term *= x / (a + k);
  }
  return Upper ? 1 - lower : lower;
}

__device__ inline double gammainc(double a, double x) { return incomplete_gamma<false>(a, x); }
__device__ inline double gammaincc(double a, double x) { return incomplete_gamma<true>(a, x); }

// For x below the mean, or near it, where `rest` is 1 - x.
__device__ inline double lower_beta(double a, double b, double x, double rest) {
  const double gap = a * rest - b * x, n = a + b;
  const double binomial = exp(stirling_rest(n) - stirling_rest(a) - stirling_rest(b) -
                              deviance(a, n * x, gap) - deviance(b, n * rest, -gap));
  const auto term = [=](int k) {
    const double m = k / 2, top = k % 2 ? -(a + m) * (n + m) : m * (b - m);
    return Vector<double, 2>{k ? top * x / ((a + k - 1) * (a + k)) : 0, 1};
  };
  return binomial == 0 ? 0 : binomial * (b / n) * continued_fraction(term);
}

template <typename T>
__device__ __noinline__ T betainc(T a, T b, T x) {
  if (!(a >= 0 && b >= 0 && a + b > 0 && x >= 0 && x <= 1)) return not_a_number<T>();
  if (x == 0 || x == 1) return x;
  if (a == 0 || b == 0) return a == 0;
  return x * (a + b + 2) < a + 1 ? lower_beta(a, b, x, 1 - x) : 1 - lower_beta(b, a, 1 - x, x);
}

// The sum of the masses from 0 to k, for a whole k from 0 to n.
template <typename T>
__device__ __noinline__ T beta_binomial_cdf(T k, T n, T a, T b) {
  T log_mass = lgamma(b + n) - lgamma(b) - lgamma(a + b + n) + lgamma(a + b);
  T total = exp(log_mass) + 0 * k;
  for (T i = 0; i < k && k <= n && isfinite(total); ++i) {
    log_mass += log((n - i) * (a + i) / ((i + 1) * (b + n - i - 1)));
    total += exp(log_mass);
  }
  return minimum(total, T(1));
}
