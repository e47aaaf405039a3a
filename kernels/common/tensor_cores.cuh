// Float32 products on tensor cores, from operands split into two float16 parts. Cards before sm_80
// compile plain twins, which are right but slow.
//
// A split value has a relative error of 2^-22 and an absolute one of 2^-25, so operands must be
// scaled to a size of about 1 or more. One beyond 65,504 makes the product NaN.

#pragma once

#include "common/warp.cuh"

// With g = lane / 4 and t = lane % 4, a lane holds
//   of A (16 x 16): A[g][2t, 2t+1], A[g+8][2t, 2t+1], A[g][2t+8, 2t+9], A[g+8][2t+8, 2t+9];
//   of B (16 x 8):  B[2t, 2t+1][g], B[2t+8, 2t+9][g];
//   of C (16 x 8):  C[g][2t], C[g][2t+1], C[g+8][2t], C[g+8][2t+1].
// The order along the summed axis is free, so kernels give lane t its entries 4t to 4t + 3.
__device__ inline int lane_row() { return lane_index() / 4; }
__device__ inline int lane_column() { return lane_index() % 4; }

// Pairing two tiles of B, this column for lane_row() leaves lane t with columns 4t to 4t + 3 of C.
__device__ inline int paired_column(int tile) {
  return lane_row() / 2 * 4 + tile * 2 + lane_row() % 2;
}

#if __CUDA_ARCH__ >= 800

__device__ inline unsigned pack_halves(float first, float second) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
  return pair;
}

__device__ inline void unpack_halves(unsigned pair, float& first, float& second) {
  asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
      : "=f"(first), "=f"(second)
      : "r"(pair));
}

__device__ inline void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#else

__device__ inline unsigned half_bits(float x) {
  const unsigned sign = unsigned(__float_as_int(x)) >> 16 & 0x8000;
  if (!(fabs(x) < 65520)) return sign | (isnan(x) ? 0x7e00 : 0x7c00);
  const int exponent = max(exponent_of(fabs(x)), -14);
  return sign | ((exponent + 14 << 10) + int(rint(fabs(x) * power_of_two<float>(10 - exponent))));
}

__device__ inline float half_value(unsigned bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction ? not_a_number<float>() : infinity<float>())
                                    : (fraction + (exponent ? 1024 : 0)) *
                                          power_of_two<float>(max(exponent, 1) - 25);
  return bits & 0x8000 ? -size : size;
}

__device__ __noinline__ unsigned pack_halves(float first, float second) {
  return half_bits(first) | half_bits(second) << 16;
}

__device__ __noinline__ void unpack_halves(unsigned pair, float& first, float& second) {
  first = half_value(pair), second = half_value(pair >> 16);
}

__device__ inline float towards_zero(double x) {
  return float(__longlong_as_double(__double_as_longlong(x) >> 29 << 29));
}

// Like the hardware, this sums exactly and then rounds towards zero.
__device__ __noinline__ void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  const auto fetch = [](unsigned low, unsigned high, int lane) {
    return __shfl_sync(kAllLanes, Uint64(high) << 32 | low, lane);
  };
  double sums[4] = {c[0], c[1], c[2], c[3]};
#pragma unroll 1
  for (int t = 0; t < 4; ++t) {
    Uint64 rows[2], columns[2];
    for (int i = 0; i < 2; ++i) {
      rows[i] = fetch(a[i], a[i + 2], 4 * lane_row() + t);
      columns[i] = fetch(b[0], b[1], 4 * (2 * lane_column() + i) + t);
    }
    for (int bit = 0; bit < 64; bit += 16) {
      const double down[2] = {half_value(rows[0] >> bit), half_value(rows[1] >> bit)};
      const double across[2] = {half_value(columns[0] >> bit), half_value(columns[1] >> bit)};
      for (int i = 0; i < 4; ++i) sums[i] += down[i / 2] * across[i % 2];
    }
  }
  for (int i = 0; i < 4; ++i) c[i] = towards_zero(sums[i]);
}

#endif

// A lane's part of A (N = 4) or of B (N = 2).
template <int N>
struct alignas(16) Split {
  unsigned high[N], low[N];

  __device__ void set(int i, float first, float second) {
    high[i] = pack_halves(first, second);
    float rounded[2];
    unpack_halves(high[i], rounded[0], rounded[1]);
    low[i] = pack_halves(first - rounded[0], second - rounded[1]);
  }

  // Entries 4t to 4t + 3 of row g + 8 * half of A, or of column g of B.
  __device__ void set_run(const Vector<float, 4>& run, int half = 0) {
    set(half, run[0], run[1]);
    set(half + N / 2, run[2], run[3]);
  }
};

// c += a b. The whole warp calls this. Rounding towards zero shrinks c by about 4e-8 for each of
// the three products, so long sums should start afresh and be added up in ordinary arithmetic.
__device__ inline void multiply_add(float (&c)[4], const Split<4>& a, const Split<2>& b) {
  mma(c, a.low, b.high);
  mma(c, a.high, b.low);
  mma(c, a.high, b.high);
}
