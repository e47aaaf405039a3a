// Float64 functions with no branches, for ordinary arguments. They take under half the instructions
// of CUDA's, and are within a few units in the last place. Any other argument sets `failed`, and
// the caller must then start again with the usual functions.
//
// Reference: NumPy and _compiler.special.

#pragma once

#include "common/base.cuh"

// An instruction reads these for free, where a literal of 64 bits would take two more to build.
__constant__ double kExpSeries[] = {1. / 479001600, 1. / 39916800, 1. / 3628800, 1. / 362880,
                                    1. / 40320,     1. / 5040,     1. / 720,     1. / 120,
                                    1. / 24,        1. / 6};
__constant__ double kAtanhSeries[] = {1. / 21, 1. / 19, 1. / 17, 1. / 15, 1. / 13,
                                      1. / 11, 1. / 9,  1. / 7,  1. / 5,  1. / 3};
// log2(e), ln 2, and ln 2 in two parts, of which the first times a whole number is exact.
__constant__ double kBases[] = {kLog2E, kLn2, 0x1.62e42fefa38p-1, 0x1.ef35793c7673p-45};

struct Haste {
  bool failed = false;

  __device__ double reciprocal(double x) {
    require_ordinary(high_word(x) & 0x7fffffff);
    return ordinary_reciprocal(x);
  }

  __device__ double exp(double x) {
    constexpr double kRounder = 0x1.8p52;  // Adding it leaves the whole part in the last bits.
    failed |= !(x < 708);
    const double rounded = x * kBases[0] + kRounder, whole = rounded - kRounder;
    const double rest = (x - whole * kBases[2]) - whole * kBases[3];
    double series = kExpSeries[0];
#pragma unroll
    for (int n = 1; n < 10; ++n) series = series * rest + kExpSeries[n];
    series = ((series * rest + 0.5) * rest + 1) * rest + 1;
    return x < -708 ? 0 : scaled(series, int(__double_as_longlong(rounded)));
  }

  __device__ double log(double x) {
    require_ordinary(high_word(x));
    const int power = (high_word(x) - kRootOfHalf) >> 20;
    const double rest = scaled(x, -power);
    return power * kBases[1] + twice_atanh((rest - 1) * ordinary_reciprocal(rest + 1));
  }

  __device__ double expit(double x) {
    const double odds = exp(-fabs(x));
    return (x < 0 ? odds : 1) * ordinary_reciprocal(1 + odds);
  }

  __device__ double log_expit(double x) {
    const double odds = exp(-fabs(x)), halved = odds > 0.4140625;
    const double ratio = (odds - halved) * ordinary_reciprocal(odds + (2 + halved));
    return (x < 0 ? x : 0) - (halved * kBases[1] + twice_atanh(ratio));
  }

  // k log(k / mean) - gap, by way of the mean times the power of two that is nearest to k.
  __device__ double deviance(double k, double mean, double gap) {
    const bool is_zero = k == 0;
    require_ordinary(high_word(mean)), require_ordinary(high_word(is_zero ? 1 : k));
    const int power = (high_word(k) - high_word(mean) + (1 << 19)) >> 20;
    const double near = scaled(mean, power), rest = power == 0 ? gap : k - near;
    const double ratio = rest * ordinary_reciprocal(k + near);
    const double within = ratio * (rest + 2 * k * atanh_excess(ratio));
    return is_zero ? mean : within + (k * power * kBases[1] + (mean - near));
  }

 private:
  static constexpr int kRootOfHalf = 0x3fe6a09e;  // its high word

  __device__ static int high_word(double x) { return int(__double_as_longlong(x) >> 32); }

  __device__ static double scaled(double x, int power) {
    return __longlong_as_double(__double_as_longlong(x) + (Uint64(unsigned(power) << 20) << 32));
  }

  // From 2^-1000 to 2^1000, which rules out negative numbers and NaN.
  __device__ void require_ordinary(int high) {
    failed |= unsigned(high) - (23u << 20) >= 2000u << 20;
  }

  // atanh(x) / x - 1, for |x| up to 0.2.
  __device__ static double atanh_excess(double x) {
    double series = kAtanhSeries[0];
#pragma unroll
    for (int n = 1; n < 10; ++n) series = series * (x * x) + kAtanhSeries[n];
    return series * (x * x);
  }

  __device__ static double twice_atanh(double x) { return 2 * x + 2 * x * atanh_excess(x); }
};
