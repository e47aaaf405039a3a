// One thread's missing entries under one Gaussian, in float64.
//
// Let P be the precision matrix, and d the difference from the mean, with zero where it is missing.
// Given the rest, the missing entries have mean -inverse(P_mm) (P d)_m and covariance
// inverse(P_mm). Reference: mixture._reference.expectation.

#pragma once

#include "common/linalg.cuh"
#include "common/warp.cuh"

template <int Dims>
using ColumnMask = Choose<Dims <= 32, unsigned, Uint64>;

// P is a product of whiteners, so a pivot below this share of its entry has lost too many digits.
constexpr double kLeastPivot = 1e-4;

struct Rotation {
  double cosine, sine;

  __device__ void operator()(double& kept, double& other) const {
    const double turned = cosine * kept + sine * other;
    other = cosine * other - sine * kept, kept = turned;
  }
};

// The Cholesky factor L of P_mm, with its diagonal inverted, and the pull inverse(L) (P d)_m. They
// are in registers for up to `Most` gaps, or if that is 0 at `spilled`, among those of the warp.
template <int Dims, int Most>
struct GapFactor {
  double held[triangle_index(Most, Most) + 1], *spilled;
  int columns[Most + 1], count;
  ColumnMask<Dims> missing;

  __device__ __forceinline__ void mark(ColumnMask<Dims> bits) {
    missing = bits, count = __popcll(bits);
#pragma unroll
    for (int a = 0; a < Most; ++a, bits &= bits - 1) columns[a] = __ffsll(bits) - 1;
  }

  // Returns whether it kept its digits.
  __device__ __forceinline__ bool factor(const double* __restrict__ precision, const double* away) {
    bool is_sound = true;
    up_to(count, [&](int a) {
      const double* own = precision + column(a);
      double halves[2] = {};
#pragma unroll
      for (int j = 0; j < Dims; ++j) halves[j % 2] += own[j * Dims] * away[j];
      double rest = halves[0] + halves[1];
      const double whole = own[column(a) * Dims];
      double pivot = whole;
      up_to(a, [&](int b) {
        double entry = own[column(b) * Dims];
        up_to(b, [&](int c) { entry -= at(a, c) * at(b, c); });
        at(a, b) = entry *= at(b, b);
        pivot -= square(entry), rest -= entry * pull(b);
      });
      is_sound &= pivot > kLeastPivot * whole;
      pull(a) = rest * (at(a, a) = rsqrt(pivot));
    });
    return is_sound;
  }

  // The same by Givens's rotations of the whitener's rows, each of which passes through the missing
  // entries of `away`.
  __device__ void factor_by_rotations(const double* whitener, double* away) {
    up_to(count, [&](int a) { pull(a) = 0, up_to(a + 1, [&](int b) { at(a, b) = 0; }); });
    for (int i = 0; i < Dims; ++i, whitener += Dims) {
      double y = 0;
      for (int j = 0; j < Dims; ++j) {
        missing >> j & 1 ? away[j] = whitener[j] : y += whitener[j] * away[j];
      }
      up_to(count, [&](int a) {
        const double arriving = away[column(a)], length = hypot(at(a, a), arriving);
        if (arriving == 0) return;
        const Rotation rotate = {at(a, a) / length, arriving / length};
        for (int b = a; b < count; ++b) rotate(at(b, a), away[column(b)]);
        rotate(pull(a), y);
      });
    }
    up_to(count, [&](int a) { at(a, a) = 1 / at(a, a); });
  }

  // Writes the means into the gaps of `away`, and returns the log of the determinant of L.
  __device__ __forceinline__ double fill(double* away) {
    double product = 1;
    int exponent = 0;
#pragma unroll(Most ? Most : 1)
    for (int a = (Most ? Most : count) - 1; a >= 0; --a) {
      if (a >= count) continue;
      const double shift = pull(a) * at(a, a);
      up_to(a, [&](int b) { pull(b) -= at(a, b) * shift; });
      away[column(a)] = -shift;
      const int power = exponent_of(product *= at(a, a));
      product *= power_of_two<double>(-power), exponent += power;
    }
    return -(log(product) + exponent * kLn2);
  }

  // L becomes its inverse, whose rows' outer products add up to the gaps' covariance.
  __device__ __forceinline__ void invert() {
    up_to(count, [&](int a) {
      up_to(a, [&](int b) {
        double total = 0;
        up_to(a, [&](int c) {
          if (c >= b) total -= at(a, c) * at(c, b);
        });
        at(a, b) = total * at(a, a);
      });
    });
  }

  template <typename Visit>
  __device__ __forceinline__ static void up_to(int end, Visit visit) {
#pragma unroll(Most ? Most : 1)
    for (int a = 0; a < (Most ? Most : end); ++a) {
      if (a < end) visit(a);
    }
  }

  __device__ __forceinline__ double& at(int a, int b) {
    return Most ? held[triangle_index(a, b)] : spilled[triangle_index(a, b) * kWarpSize];
  }

  __device__ __forceinline__ int column(int a) const {
    if (Most) return columns[a];
    auto left = missing;
    for (; a > 0; --a) left &= left - 1;
    return __ffsll(left) - 1;
  }

 private:
  __device__ __forceinline__ double& pull(int a) { return at(Most ? Most : count, a); }
};
