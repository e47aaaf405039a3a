// Float64 products on tensor cores. Cards before sm_80 compile a plain twin, which is right but
// slow.

#pragma once

#include "common/tensor_cores.cuh"

// c (16 x 8) += a (16 x 8) b (8 x 8). The whole warp calls this. With g = lane_row(), and s and s'
// this lane_column()'s two places along the summed axis, a lane holds A[g][s], A[g+8][s], A[g][s'],
// A[g+8][s'], and B[s][g], B[s'][g]. C is laid out as in tensor_cores.cuh.
#if __CUDA_ARCH__ >= 900

__device__ inline void mma(double (&c)[4], const double (&a)[4], const double (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b[0]), "d"(b[1]));
}

#elif __CUDA_ARCH__ >= 800

__device__ inline void mma(double (&c)[4], const double (&a)[4], const double (&b)[2]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(c[i % 2 * 2]), "+d"(c[i % 2 * 2 + 1])
        : "d"(a[i]), "d"(b[i / 2]));
  }
}

#else

__device__ __noinline__ void mma(double (&c)[4], const double (&a)[4], const double (&b)[2]) {
#pragma unroll 1
  for (int place = 0; place < 8; ++place) {
    const int t = place / 2, s = place % 2;
    double down[2], across[2];
    for (int i = 0; i < 2; ++i) {
      down[i] = __shfl_sync(kAllLanes, a[2 * s + i], 4 * lane_row() + t);
      across[i] = __shfl_sync(kAllLanes, b[s], 4 * (2 * lane_column() + i) + t);
    }
    for (int i = 0; i < 4; ++i) c[i] += down[i / 2] * across[i % 2];
  }
}

#endif
