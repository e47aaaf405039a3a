// Diagonal Gaussians as matrix products on tensor cores. With z = (x - centre) * scale, a log joint
// density is linear in the features (z, z^2), and the moments are sums of them.
//
// Both products have a warp take 32 components (A) and a block share 16 tiles of features (B).

#pragma once

#include "common/tensor_cores.cuh"
#include "mixture/window.cuh"

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;
constexpr int kOwnComponents = 32, kGroup = kWarps * kOwnComponents;
constexpr int kTiles = 16;
constexpr int kStageColumns = 16;  // of x, in one stage of the densities' product

// Coefficients are at most 64 within the trusted reach. This lifts the small ones.
constexpr float kCoefficientLift = 256;

// A stage is two steps along the summed axis.
using Features = Split<2>[kTiles][2][kWarpSize];
using Coefficients = Split<4>[2][2];  // by tile of 16 components, and step

// Adds one stage to the first `n_tiles`, rounded up to four, of `sums`. The whole warp calls this.
__device__ inline void multiply_stage(const Coefficients& a, const Features& features, int n_tiles,
                                      float (&sums)[2][kTiles][4]) {
#pragma unroll
  for (int first = 0; first < kTiles; first += 4) {
    if (first >= n_tiles) break;
#pragma unroll
    for (int tile = first; tile < first + 4; ++tile) {
      const Split<2> b[2] = {features[tile][0][lane_index()], features[tile][1][lane_index()]};
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        float product[4] = {};
        multiply_add(product, a[m][0], b[0]);
        multiply_add(product, a[m][1], b[1]);
#pragma unroll
        for (int e = 0; e < 4; ++e) sums[m][tile][e] += product[e];
      }
    }
  }
}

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

__device__ inline void store_features(Vector<float, 4> z, Split<2>& linear, Split<2>& squared) {
  Split<2> split;
  split.set_run(z);
  linear = split;
#pragma unroll
  for (int e = 0; e < 4; ++e) z[e] *= z[e];
  split.set_run(z);
  squared = split;
}
