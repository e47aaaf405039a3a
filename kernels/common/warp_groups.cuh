// Split products whose right operand is in shared memory, made by a *warp group* of four warps.
//
// On Hopper they are `wgmma` instructions, which read that operand themselves and leave the issue
// slots to other warps. CuPy compiles for sm_90, so launch.py tells the assembler of sm_90a and
// defines WARP_GROUPS. On other cards each warp makes its own products.

#pragma once

#include "common/tensor_cores.cuh"

constexpr int kGroupWarps = 4, kGroupTiles = 16;  // of 8 columns, in one product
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

template <bool Adds>
__device__ void start_mma(GroupSums& c, const unsigned (&a)[4], const void* b) {
  // In units of 16 bytes: the address, the step along the summed axis, and that between tiles.
  const unsigned address = unsigned(__cvta_generic_to_shared(b)) / 16;
  const Uint64 descriptor = Uint64(16) << 32 | (8 << 16) + address;
#define TILE(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define TILES(i) TILE(i), TILE(i + 1), TILE(i + 2), TILE(i + 3)
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "
      "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, "
      "%38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, "
      "%56, %57, %58, %59, %60, %61, %62, %63}, {%64, %65, %66, %67}, %68, %69, 1, 1, 0;"
      : TILES(0), TILES(4), TILES(8), TILES(12)
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), "n"(int(Adds)));
#undef TILES
#undef TILE
}

// sums += a[0] b[0] + a[1] b[1] in at least the first `n_tiles`, starting afresh as `multiply_add`
// advises. A warp that is not `wanted` may skip that. The whole warp group calls this.
__device__ __forceinline__ void group_multiply_add(GroupSums& sums, const Split<4> (&a)[2],
                                                   const SharedOperand (&b)[2], int /* n_tiles */,
                                                   bool /* wanted */) {
  GroupSums product;
  asm volatile(".target sm_90a");
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  start_mma<false>(product, a[0].low, b[0].high), start_mma<true>(product, a[0].high, b[0].low);
  start_mma<true>(product, a[1].low, b[1].high), start_mma<true>(product, a[1].high, b[1].low);
  start_mma<true>(product, a[0].high, b[0].high), start_mma<true>(product, a[1].high, b[1].high);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int at = 0; at < 4 * kGroupTiles; ++at) {
    asm volatile("" : "+f"(product[at / 4][at % 4])::"memory");  // Nothing may read it earlier.
    sums[at / 4][at % 4] += product[at / 4][at % 4];
  }
}

#else

struct SharedOperand {
  Split<2> tiles[kGroupTiles][kWarpSize];

  __device__ void set(int tile, const Split<2>& own) { tiles[tile][lane_index()] = own; }
};

__device__ inline void release_operands() {}

__device__ __forceinline__ void group_multiply_add(GroupSums& sums, const Split<4> (&a)[2],
                                                   const SharedOperand (&b)[2], int n_tiles,
                                                   bool wanted) {
#pragma unroll
  for (int tile = 0; tile < kGroupTiles; ++tile) {
    if (tile % 4 == 0 && (tile >= n_tiles || !wanted)) break;
    const Split<2> own[2] = {b[0].tiles[tile][lane_index()], b[1].tiles[tile][lane_index()]};
    float product[4] = {};
    multiply_add(product, a[0], own[0]);
    multiply_add(product, a[1], own[1]);
#pragma unroll
    for (int e = 0; e < 4; ++e) sums[tile][e] += product[e];
  }
}

#endif
