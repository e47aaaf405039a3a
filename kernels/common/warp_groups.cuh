// Split products whose right operand is in shared memory, made by a *warp group* of four warps.
//
// On Hopper they are `wgmma` instructions, which read that operand themselves and leave the issue
// slots to other warps. CuPy compiles for sm_90, so launch.py tells the assembler of sm_90a and
// defines WARP_GROUPS. On other cards each warp makes its own products.

#pragma once

#include "common/tensor_cores.cuh"

constexpr int kGroupTiles = 16;  // of 8 columns, in one product
using GroupSums = float[kGroupTiles][4];

#if __CUDA_ARCH__ >= 900 && defined(WARP_GROUPS)

// B (16 x 128). The hardware wants each register of a tile's 32 lanes in 128 bytes of its own.
struct alignas(128) SharedOperand {
  unsigned high[kGroupTiles][2][kWarpSize], low[kGroupTiles][2][kWarpSize];

  __device__ void set(int tile, const Split<2>& own) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      high[tile][i][lane_index()] = own.high[i], low[tile][i][lane_index()] = own.low[i];
  }
};

// A thread that has set operands calls this, and then a barrier hands them to the products.
__device__ inline void release_operands() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// In units of 16 bytes: the address, the step along the summed axis, and that between tiles.
__device__ inline Uint64 descriptor_of(const void* part) {
  return Uint64(16) << 32 | (8 << 16) + unsigned(__cvta_generic_to_shared(part)) / 16;
}

__device__ __forceinline__ void add_product(GroupSums& sums, const Split<4> (&a)[2],
                                            const SharedOperand (&b)[2]) {
  GroupSums c;
  // It is one statement, so that the compiler touches none of the registers before the wait.
  // clang-format off
#define MMA(a, b, adds) \
  "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, " \
  "%38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, " \
  "%56, %57, %58, %59, %60, %61, %62, %63}, {" a "}, " b ", " adds ", 1, 1, 0;\n"
#define TILE(i) "=f"(c[i][0]), "=f"(c[i][1]), "=f"(c[i][2]), "=f"(c[i][3])
#define TILES(i) TILE(i), TILE(i + 1), TILE(i + 2), TILE(i + 3)
#define PART(own) "r"(own[0]), "r"(own[1]), "r"(own[2]), "r"(own[3])
  asm volatile(
      ".target sm_90a\n"
      "wgmma.fence.sync.aligned;\n"
      MMA("%68, %69, %70, %71", "%80", "0") MMA("%64, %65, %66, %67", "%81", "1")
      MMA("%76, %77, %78, %79", "%82", "1") MMA("%72, %73, %74, %75", "%83", "1")
      MMA("%64, %65, %66, %67", "%80", "1") MMA("%72, %73, %74, %75", "%82", "1")
      "wgmma.commit_group.sync.aligned;\n"
      "wgmma.wait_group.sync.aligned 0;"
      : TILES(0), TILES(4), TILES(8), TILES(12)
      : PART(a[0].high), PART(a[0].low), PART(a[1].high), PART(a[1].low),
        "l"(descriptor_of(b[0].high)), "l"(descriptor_of(b[0].low)),
        "l"(descriptor_of(b[1].high)), "l"(descriptor_of(b[1].low))
      : "memory");
#undef PART
#undef TILES
#undef TILE
#undef MMA
  // clang-format on
#pragma unroll
  for (int at = 0; at < 4 * kGroupTiles; ++at) sums[at / 4][at % 4] += c[at / 4][at % 4];
}

// sums[m] += a[m][0] b[0] + a[m][1] b[1] in at least the first `n_tiles`, starting afresh as
// `multiply_add` advises. A warp that is not `wanted` may skip that. The whole warp group calls
// this.
__device__ __forceinline__ void group_multiply_add(GroupSums (&sums)[2], const Split<4> (&a)[2][2],
                                                   const SharedOperand (&b)[2], int /* n_tiles */,
                                                   bool /* wanted */) {
  add_product(sums[0], a[0], b), add_product(sums[1], a[1], b);
}

#else

struct SharedOperand {
  Split<2> tiles[kGroupTiles][kWarpSize];

  __device__ void set(int tile, const Split<2>& own) { tiles[tile][lane_index()] = own; }
};

__device__ inline void release_operands() {}

__device__ __forceinline__ void group_multiply_add(GroupSums (&sums)[2], const Split<4> (&a)[2][2],
                                                   const SharedOperand (&b)[2], int n_tiles,
                                                   bool wanted) {
  if (!wanted) return;
#pragma unroll
  for (int tile = 0; tile < kGroupTiles; ++tile) {
    if (tile % 4 == 0 && tile >= n_tiles) break;
    const Split<2> own[2] = {b[0].tiles[tile][lane_index()], b[1].tiles[tile][lane_index()]};
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      float product[4] = {};
      multiply_add(product, a[m][0], own[0]);
      multiply_add(product, a[m][1], own[1]);
#pragma unroll
      for (int e = 0; e < 4; ++e) sums[m][tile][e] += product[e];
    }
  }
}

#endif
