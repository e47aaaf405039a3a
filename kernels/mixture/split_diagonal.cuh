// Diagonal Gaussians as matrix products on tensor cores. With z = (x - centre) * scale, a log joint
// density is linear in the features (z, z^2), and the moments are sums of them.
//
// Both products have a warp take 32 components (A) and a block share 16 tiles of features (B).

#pragma once

#include "common/warp_groups.cuh"
#include "mixture/window.cuh"

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kOwnComponents = 32, kGroup = kWarps * kOwnComponents;
constexpr int kTiles = kGroupTiles;
constexpr int kStageColumns = 16;  // of x, in one stage of the densities' product

// Coefficients are at most 64 within the trusted reach. This lifts the small ones.
constexpr float kCoefficientLift = 256;

// A stage is two steps along the summed axis.
using Features = SharedOperand[2];
using Coefficients = Split<4>[2][2];  // by tile of 16 components, and step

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

// Sets z in one tile of an operand, and its squares in another.
__device__ inline void set_features(Vector<float, 4> z, SharedOperand& linear, int linear_tile,
                                    SharedOperand& squared, int squared_tile) {
  Split<2> split;
  split.set_run(z);
  linear.set(linear_tile, split);
#pragma unroll
  for (int e = 0; e < 4; ++e) z[e] *= z[e];
  split.set_run(z);
  squared.set(squared_tile, split);
}
