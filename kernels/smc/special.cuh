// Functions for traced models that CUDA lacks, or defines otherwise than NumPy.
//
// Reference: NumPy, SciPy and smc._special.

#pragma once

#include "common/base.cuh"

constexpr double kPi = 3.14159265358979323846;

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

// k log(k / mean) - gap, where gap = k - mean is given since callers know it more exactly.
template <typename T>
__device__ T deviance(T k, T mean, T gap) {
  if (k == 0) return mean;
  const T v = gap / (k + mean);
  if (fabs(v) < T(0.1)) {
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

// log I0(x) - x for x >= 0: by the power series, or beyond it by the asymptotic one.
template <typename T>
__device__ __noinline__ T log_scaled_bessel(T x) {
  const bool near = x < 25;
  T term = 1, total = 1;
  for (int k = 1; term > Limits<T>::kEpsilon * total; ++k) {
    total += term *= near ? square(x / (2 * k)) : square(T(2 * k - 1)) / (8 * k) / x;
  }
  return log(total) - (near ? x : T(0.5) * (T(kLog2Pi) + log(x)));
}
