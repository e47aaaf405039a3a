// Diagonal Gaussians as matrix products on tensor cores. With z = (x - centre) * scale, a log joint
// density is linear in the features (z, z^2), and the moments are sums of them.
//
// Both products have a warp take 16 components (A) and a block share 16 tiles of features (B).

#pragma once

#include "common/warp_groups.cuh"
#include "mixture/window.cuh"

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize, kGroup = 16 * kWarps;
constexpr int kStageColumns = 16;  // of x, in one stage of the densities' product

// Coefficients are at most 64 within the trusted reach. This lifts the small ones.
constexpr float kCoefficientLift = 256;

// A stage is two steps along the summed axis.
using Features = SharedOperand[2];

// A warp's left operand for one step of the densities' product.
struct Coefficients {
  Vector<unsigned, 4> high[kWarpSize], low[kWarpSize];

  __device__ Split<4> own() const {
    const Vector<unsigned, 4> parts[2] = {high[lane_index()], low[lane_index()]};
    Split<4> found;
#pragma unroll
    for (int i = 0; i < 4; ++i) found.high[i] = parts[0][i], found.low[i] = parts[1][i];
    return found;
  }

  __device__ void set(const Split<4>& own) {
    high[lane_index()] = load_vector<4>(own.high), low[lane_index()] = load_vector<4>(own.low);
  }
};

__device__ inline Split<2> split(const Vector<float, 4>& run) {
  Split<2> parts;
  parts.set_run(run);
  return parts;
}

// One turn of a block's loop, after which the next stage's features have been set out. The two warp
// groups take its halves in opposite order, so that one converts while the other multiplies.
template <typename Multiply, typename SetOut>
__device__ __forceinline__ void take_turn(Multiply multiply, SetOut set_out) {
  const bool leads = warp_index() < kGroupWarps;
  __syncthreads();
  if (!leads) set_out();
  multiply();
  if (leads) set_out();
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

__device__ inline Vector<float, 4> squares(const Vector<float, 4>& z) {
  return {square(z[0]), square(z[1]), square(z[2]), square(z[3])};
}
