// The M-step: each component's proposed parameters, and a report on them.
//
// Launch: a block per component of each member. Reference: mixture._reference.maximisation.

#include "mixture/update.cuh"

__global__ void __launch_bounds__(1024)
    update(const Member* members, double* parameters,  // (slots, size)
           const double* __restrict__ sums,            // (members, K, 1 + M)
           const double* __restrict__ variances,       // (slots, D) or null
           double* proposals,                          // (members, size)
           Report* reports,                            // (members, K)
           ParameterLayout layout, IterationRule rule, Index whitened) {
  const Index position = blockIdx.x / layout.n_components;
  const Member& member = members[position];
  if (!member.waits() || member.stop != kRunning) return;
  const Update propose = {Mixture(layout, parameters, member.slot),
                          Mixture(layout, proposals, position),
                          sums + position * layout.sums_size(),
                          variances ? variances + member.slot * layout.n_dims : nullptr,
                          rule.reg_covar,
                          whitened != 0};
  propose(blockIdx.x % layout.n_components, reports + blockIdx.x,
          layout.diagonal && member.path == kSplit);
}
