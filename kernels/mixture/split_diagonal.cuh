// Diagonal Gaussians as matrix products on tensor cores. With z = (x - centre) * scale, a log joint
// density is linear in the features (z, z^2), and the moments are sums of them.
//
// Both products have a warp take 32 components (A) and a block share 16 tiles of features (B).

#pragma once

#include "common/warp_groups.cuh"
#include "mixture/window.cuh"

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kOwnComponents = 32, kGroup = kWarps * kOwnComponents;
constexpr int kTiles = 2 * kGroupTiles;
constexpr int kStageColumns = 16;  // of x, in one stage of the densities' product

// Coefficients are at most 64 within the trusted reach. This lifts the small ones.
constexpr float kCoefficientLift = 256;

// A stage is two steps along the summed axis.
using Coefficients = Split<4>[2][2];  // by tile of 16 components, and step

struct Features {
  SharedOperand halves[2][2];  // and steps

  __device__ void set(int tile, int step, const Vector<float, 4>& run) {
    Split<2> split;
    split.set_run(run);
    halves[tile / kGroupTiles][step].set(tile % kGroupTiles, split);
  }
};

struct Sums {
  GroupProduct halves[2][2] = {};  // and tiles of 16 components

  __device__ float at(int m, int tile, int e) const {
    return halves[tile / kGroupTiles][m][tile % kGroupTiles][e];
  }

  // Adds one stage to at least the first `n_tiles`, once the block has set its features. The whole
  // block calls this.
  __device__ __forceinline__ void add(const Coefficients& a, const Features& features, int n_tiles,
                                      bool has_components) {
    release_operands();
    __syncthreads();
    if (!kWarpsGoTogether && !has_components) return;
    group_multiply_add(halves[0], a, features.halves[0], n_tiles);
    if (n_tiles > kGroupTiles)
      group_multiply_add(halves[1], a, features.halves[1], n_tiles - kGroupTiles);
  }
};

// z = x * scale + shift for one column. Columns past the last give zero.
struct Standardiser {
  float scale, shift;

  __device__ static Standardiser of(const Mixture& mixture, int column) {
    if (column >= mixture.n_dims) return {0, 0};
    const float scale = float(mixture.scale()[column]);
    return {scale, -float(mixture.centre()[column]) * scale};
  }

  __device__ float operator()(float x) const { return x * scale + shift; }
};

__device__ inline Vector<float, 4> squares(const Vector<float, 4>& z) {
  return {square(z[0]), square(z[1]), square(z[2]), square(z[3])};
}
