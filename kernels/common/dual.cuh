// A number with its derivative along one direction.

#pragma once

#include "common/base.cuh"

struct Dual {
  double value, slope;

  __device__ Dual(double value = 0, double slope = 0) : value(value), slope(slope) {}

  // Each of these is one fused multiply-add for every product.
  __device__ void add_product(double a, Dual b) { value += a * b.value, slope += a * b.slope; }
  __device__ void add_product(Dual a, Dual b) {
    add_product(a.value, b);
    slope += a.slope * b.value;
  }
};

__device__ inline Dual operator-(Dual a) { return {-a.value, -a.slope}; }
__device__ inline Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }
__device__ inline Dual operator+(Dual a, double b) { return {a.value + b, a.slope}; }
__device__ inline Dual operator+(double a, Dual b) { return b + a; }
__device__ inline Dual operator-(Dual a, Dual b) { return a + -b; }
__device__ inline Dual operator-(Dual a, double b) { return a + -b; }
__device__ inline Dual operator-(double a, Dual b) { return a + -b; }
__device__ inline Dual operator*(Dual a, double b) { return {a.value * b, a.slope * b}; }
__device__ inline Dual operator*(double a, Dual b) { return b * a; }

__device__ inline Dual operator*(Dual a, Dual b) {
  return {a.value * b.value, a.slope * b.value + a.value * b.slope};
}

__device__ inline Dual operator/(double a, Dual b) {
  const double inverse = 1 / b.value, value = a * inverse;
  return {value, -value * (b.slope * inverse)};
}

__device__ inline Dual operator/(Dual a, Dual b) { return a * (1 / b); }
__device__ inline Dual operator/(Dual a, double b) { return a * (1 / b); }
__device__ inline bool operator<(Dual a, Dual b) { return a.value < b.value; }
__device__ inline bool operator>(Dual a, Dual b) { return a.value > b.value; }

__device__ inline Dual fabs(Dual a) { return a.value < 0 ? -a : a; }
__device__ inline Dual sin(Dual a) { return {sin(a.value), cos(a.value) * a.slope}; }
__device__ inline Dual cos(Dual a) { return {cos(a.value), -sin(a.value) * a.slope}; }

__device__ inline Dual sqrt(Dual a) {
  const double root = sqrt(a.value);
  return {root, 0.5 * a.slope / root};
}

__device__ inline Dual exp(Dual a) {
  const double value = exp(a.value);
  return {value, value * a.slope};
}

__device__ inline Dual expm1(Dual a) {
  const double value = expm1(a.value);
  return {value, (value + 1) * a.slope};
}
