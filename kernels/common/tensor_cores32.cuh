// Float32 products on tensor cores, from operands split into two TF32 parts. That is half as fast
// as splitting into float16, but keeps float32's range. Cards before sm_80 compile a plain twin,
// which is right but slow.

#pragma once

#include "common/tensor_cores64.cuh"

// TF32 is a float32 whose last 13 bits are ignored.
__device__ inline float cut_to_tf32(int bits) { return __int_as_float(bits & -(1 << 13)); }

// c += a b, laid out as in tensor_cores64.cuh. The whole warp calls this.
#if __CUDA_ARCH__ >= 800

__device__ inline void mma(float (&c)[4], const float (&a)[4], const float (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_int(a[0])), "r"(__float_as_int(a[1])), "r"(__float_as_int(a[2])),
        "r"(__float_as_int(a[3])), "r"(__float_as_int(b[0])), "r"(__float_as_int(b[1])));
}

#else

// Like the hardware, this sums exactly and then rounds towards zero.
__device__ __noinline__ void mma(float (&c)[4], const float (&a)[4], const float (&b)[2]) {
  double sums[4], down[4], across[2];
  for (int i = 0; i < 4; ++i) sums[i] = c[i], down[i] = cut_to_tf32(__float_as_int(a[i]));
  for (int i = 0; i < 2; ++i) across[i] = cut_to_tf32(__float_as_int(b[i]));
  mma(sums, down, across);
  for (int i = 0; i < 4; ++i) c[i] = towards_zero(sums[i]);
}

#endif

// A lane's part of A (N = 4) or of B (N = 2). The high parts are rounded to the nearest, so that
// what the products leave out has no bias.
template <int N>
struct SplitTF32 {
  float high[N], low[N];

  __device__ void set(int i, float value) {
    high[i] = cut_to_tf32(unsigned(__float_as_int(value)) + (1 << 12));
    low[i] = value - high[i];
  }
};
