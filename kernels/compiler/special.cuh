// The operations of compiled models that CUDA lacks, or defines otherwise than NumPy.
//
// Reference: NumPy, SciPy and _compiler.special.

#pragma once

#include "common/base.cuh"

constexpr double kPi = 3.14159265358979323846;

// Calls `visit(i)` for each place of a tape's axis.
template <int Length, typename Visit>
__device__ __forceinline__ void for_each_place(Visit visit) {
#pragma unroll(Length <= 16 ? Length : 4)
  for (int i = 0; i < Length; ++i) visit(i);
}

__device__ inline double look_up(const double* table, int stride, int size, double index) {
  const bool valid = index >= 0 && index < size && index == floor(index);
  return valid ? table[int(index) * stride] : not_a_number<double>();
}

// The product of two derivatives: zero if either is, even where the other is not finite.
template <typename T>
__device__ T chain(T a, T b) {
  return a == 0 || b == 0 ? 0 : a * b;
}

// Keeps a correlation of zero times a power of the distance zero.
template <typename T>
__device__ T capped(T squared_distance) {
  return squared_distance > T(1e30) ? T(1e30) : squared_distance;
}

// The number with as many doubles below it as above it, between `low` and `high`.
__device__ inline double midway(double low, double high) {
  constexpr Index kSign = -0x7fffffffffffffffll - 1;
  const auto ordered = [](Index bits) { return bits < 0 ? kSign - bits : bits; };
  const Index first = ordered(__double_as_longlong(low));
  const Index last = ordered(__double_as_longlong(high));
  return __longlong_as_double(ordered((first >> 1) + (last >> 1) + (first & last & 1)));
}

template <typename T>
__device__ T maximum(T a, T b) {
  return a > b || isnan(a) ? a : b;
}

template <typename T>
__device__ T minimum(T a, T b) {
  return a < b || isnan(a) ? a : b;
}

template <typename T>
__device__ T sign(T a) {
  return a > 0 ? 1 : a < 0 ? -1 : a;
}

// With the sign of b.
template <typename T>
__device__ T modulo(T a, T b) {
  const T rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <typename T>
__device__ T floor_divide(T a, T b) {
  const T rest = fmod(a, b);
  return b == 0 ? a / b : rint((a - rest) / b) - (rest != 0 && (rest < 0) != (b < 0));
}

template <typename T>
__device__ T log_add_exp(T a, T b) {
  return a == b ? a + T(kLn2) : maximum(a, b) + log1p(exp(-fabs(a - b)));
}

template <typename T>
__device__ T expit(T x) {
  return 1 / (1 + exp(-x));
}

template <typename T>
__device__ T log_expit(T x) {
  return -log_add_exp(T(0), -x);
}

// k log(k / mean) - gap, where gap = k - mean is given since callers know it more exactly.
template <typename T>
__device__ T deviance(T k, T mean, T gap) {
  if (k == 0) return mean;
  if (fabs(gap) < T(0.1) * (k + mean)) {
    const T v = gap / (k + mean);
    T series = 0;
#pragma unroll
    for (int odd = sizeof(T) == 4 ? 9 : 17; odd >= 3; odd -= 2)
      series = (series + T(1) / odd) * v * v;
    return v * (gap + 2 * k * series);
  }
  const T ratio = k / mean;
  return k * (isinf(ratio) || ratio == 0 ? log(k) - log(mean) : log(ratio)) - gap;
}

template <typename T>
__device__ __noinline__ T small_stirling_rest(T n) {
  return n == 0 ? 0 : lgamma(n + 1) - n * log(n) + n;
}

// log n! - (n log n - n)
template <typename T>
__device__ T stirling_rest(T n) {
  if (n < (sizeof(T) == 4 ? 3 : 15)) return small_stirling_rest(n);
  const T x = 1 / n, y = x * x;
  const T series =
      T(1. / 12) - y * (T(1. / 360) - y * (T(1. / 1260) - y * (T(1. / 1680) - y * T(1. / 1188))));
  return T(0.5) * (T(kLog2Pi) + log(n)) + x * series;
}

// log I0(x) - x and its derivative, for x >= 0: by the power series, or else the asymptotic one.
template <typename T, bool Slope>
__device__ __noinline__ T bessel_series(T x) {
  const bool near = x < 25;
  T term = 1, total = 1, moment = 0;
  for (int k = 1; term > Limits<T>::kEpsilon * (Slope && !near ? moment : total); ++k) {
    total += term *= near ? square(x / (2 * k)) : square(T(2 * k - 1)) / (8 * k) / x;
    moment += k * term;
    if (!near && k > 2 * x) break;  // From there the terms grow.
  }
  if (!Slope) return log(total) - (near ? x : T(0.5) * (T(kLog2Pi) + log(x)));
  return x == 0 ? -1 : near ? 2 * moment / (x * total) - 1 : -(T(0.5) + moment / total) / x;
}

template <typename T>
__device__ T log_scaled_bessel(T x) {
  return bessel_series<T, false>(x);
}

template <typename T>
__device__ T bessel_slope(T x) {
  return bessel_series<T, true>(x);
}
