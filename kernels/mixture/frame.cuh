// The frame in which diagonal Gaussians are expanded. The whole block calls these.
//
// Reference: ParameterLayout.pack.

#pragma once

#include "common/block.cuh"
#include "mixture/records.cuh"

// The centre and scale of each column: its mean, and the inverse of its usual deviation.
template <typename Weight>
__device__ void standardise(const Mixture& mixture, Weight weight_of) {
  __shared__ Vector<double, 3> by_warp[kMaxWarps][kWarpSize];
  for (Index first = 0; first < mixture.n_dims; first += kWarpSize) {
    const Index j = min(first + lane_index(), mixture.n_dims - 1);
    Vector<double, 3> total = {};
#pragma unroll 4
    for (Index k = warp_index(); k < mixture.n_components; k += warp_count()) {
      const double count = weight_of(k);
      total[0] += count;
      total[1] += count * mixture.mean(k)[j];
      total[2] += count * mixture.covariance(k)[j];
    }
    by_warp[warp_index()][lane_index()] = total;
    __syncthreads();
    if (warp_index() == 0 && first + lane_index() < mixture.n_dims) {
      for (int warp = 1; warp < warp_count(); ++warp) {
        for (int i = 0; i < 3; ++i) total[i] += by_warp[warp][lane_index()][i];
      }
      mixture.centre()[j] = float(total[1] / total[0]);
      mixture.scale()[j] = round_down_to_power_of_two(sqrt(total[0] / total[2]));
    }
    __syncthreads();
  }
}

// Whether some component is too far from that frame, or too unlike it. See ParameterLayout.paths.
__device__ inline bool out_of_reach(const Mixture& mixture) {
  double reach = 0;
  for (Index k = warp_index(); k < mixture.n_components; k += warp_count()) {
    double distance = 0;
#pragma unroll 4
    for (Index j = lane_index(); j < mixture.n_dims; j += kWarpSize) {
      const double whitener = mixture.whitener(k)[j], scale = mixture.scale()[j];
      const double width = square(mixture.factor(k)[j] * scale);
      distance += square((mixture.mean(k)[j] - mixture.centre()[j]) * whitener);
      if (!(width * kTrustedReach >= 1 && width <= kTrustedReach)) distance = infinity<double>();
    }
    reach = max(reach, warp_reduce(distance, Sum()));
  }
  return block_reduce(reach, Max()) > kTrustedReach;
}
