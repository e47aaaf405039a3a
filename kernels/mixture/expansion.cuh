// Diagonal Gaussians as a float64 matrix product. With z = (x - centre) * scale, a component's
// squared distance from a row is linear in the features (z, z^2), plus its *reach*: its own squared
// distance from the centre. A product takes 16 components, by 4 columns' 8 features.

#pragma once

#include "common/tensor_cores64.cuh"
#include "gpustats.distributions._gaussian.densities:EXPANDED_REACH"
#include "mixture/window.cuh"

// Beside a count so far, shares of 1e-32 of it are lost in rounding, even in their millions.
constexpr float kLogOfLostShare = -74;
constexpr int kStepColumns = 4;
using Coefficients = Vector<double, 4>;  // a lane's part of the left operand

// Whether the moments of the 16 components from `top` on are best expanded too: they are near
// enough to the centre, and in a sample of the window's rows many shares count. The whole warp
// calls this.
template <typename Real>
__device__ bool are_crowded(const Window<Real>& window, int top, const double* reaches) {
  constexpr int kSampled = 16, kLeastCounted = 24;  // rows for each lane, and shares in all
  const int n_components = window.mixture.n_components;
  const int k = min(top + lane_index() % 16, n_components - 1);
  const int padded = n_components > 16 ? ceil_div(n_components, 32) * 32 : 16;
  int count = 0;
#pragma unroll
  for (int i = 0; i < kSampled; ++i) {
    const int row = Index(2 * i + lane_index() / 16) * window.n_rows / (2 * kSampled);
    count += window.log_joints(k)[row] - window.peaks()[row] > kLogOfLostShare;
  }
  const bool is_near = reaches[window.position * padded + k] < kExpandedReach;
  return warp_reduce(count, Sum()) >= kLeastCounted && !__any_sync(kAllLanes, !is_near);
}
