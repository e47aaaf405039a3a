// Concludes a pass for each member, and renews the frame in which diagonal Gaussians are expanded.
//
// Launch: a block per member. Reference: mixture._reference.maximisation, and Layout.pack.

#include "mixture/conclude.cuh"

// The centre and scale of each column: its mean, and the inverse of its usual deviation.
__device__ void standardise(const Mixture& mixture, const double* sums) {
  __shared__ Vector<double, 3> by_warp[kMaxWarps][kWarpSize];
  for (Index first = 0; first < mixture.n_dims; first += kWarpSize) {
    const Index j = min(first + lane_index(), mixture.n_dims - 1);
    Vector<double, 3> total = {};
#pragma unroll 4
    for (Index k = warp_index(); k < mixture.n_components; k += warp_count()) {
      const double count = sums[k * mixture.sums_width() + 1];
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

// Whether some component is too far from that frame, or too unlike it. See Layout.routes.
__device__ bool out_of_reach(const Mixture& mixture) {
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

__global__ void __launch_bounds__(1024)
    conclude_pass(Member* members, double* parameters,  // (slots, size)
                  const double* __restrict__ sums,      // (members, K, 1 + M)
                  double* proposals,                    // (members, size)
                  const Report* reports,                // (members, K)
                  double* history,                      // (slots, history_width)
                  Index history_width, Layout layout, Rule rule) {
  Member& member = members[blockIdx.x];
  if (!member.waits()) return;
  const Mixture mixture(layout, parameters, member.slot);
  sums += blockIdx.x * layout.sums_size();
  const bool changed = conclude(member, mixture, Mixture(layout, proposals, blockIdx.x), sums,
                                reports + blockIdx.x * layout.n_components, rule,
                                history + member.slot * history_width);
  if (!changed || !layout.diagonal || member.least != kSplit || rule.mode == kLloyd) return;
  standardise(mixture, sums);
  if (out_of_reach(mixture) && threadIdx.x == 0) member.route = kPlain;
}
