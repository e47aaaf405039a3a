// Each member's TiedTable, and a mark on all its runs of rows if that can be trusted. See tied.cuh.
//
// Launch: a block for each member.

#include "common/block.cuh"
#include "gpustats.distributions._gaussian.densities:EXPANDED_REACH"
#include "mixture/tied.cuh"

__global__ void __launch_bounds__(1024)
    tabulate_tied(const Member* members, double* parameters, double* tied,
                  unsigned char* marks,  // (members, n_runs)
                  Index n_runs, ParameterLayout layout) {
  const Member& member = members[blockIdx.x];
  if (!member.waits()) return;
  const Mixture mixture(layout, parameters, member.slot);
  const TiedTable table(tied, blockIdx.x, layout);
  const int n = layout.n_dims;
  for (int j = warp_index(); j < n; j += warp_count()) {
    double sum = 0;
    for (Index k = lane_index(); k < layout.n_components; k += kWarpSize)
      sum += exp(mixture.log_weight(k)) * mixture.mean(k)[j];
    sum = warp_reduce(sum, Sum());
    if (lane_index() == 0) table.centre()[j] = sum;
  }
  __syncthreads();

  const double* whitener = mixture.whitener(0);
  bool is_near = true;
  for (Index k = warp_index(); k < layout.n_components; k += warp_count()) {
    // Between collinear columns the terms of a whitened mean are far larger than their sum.
    double *whitened = table.slope(k), reach = 0, terms = 0;
    for (int i = lane_index(); i < n; i += kWarpSize) {
      double sum = 0;
      for (int j = 0; j <= i; ++j) {
        const double term = whitener[i * n + j] * (mixture.mean(k)[j] - table.centre()[j]);
        sum += term, terms += square(term);
      }
      whitened[i] = sum, reach += square(sum);
    }
    reach = warp_reduce(reach, Sum()), terms = warp_reduce(terms, Sum());
    is_near &= reach < kExpandedReach && terms < kExpandedReach;
    if (lane_index() == 0) table.reach(k) = reach;
    for (int first = 0; first < n; first += kWarpSize) {
      const int j = first + lane_index();
      double sum = 0;
      __syncwarp();
      for (int i = j; i < n; ++i) sum += whitener[i * n + j] * whitened[i];
      __syncwarp();
      if (j < n) table.slope(k)[j] = -2 * sum;
    }
  }
  is_near = !__syncthreads_or(!is_near);
  for (Index run = threadIdx.x; run < n_runs; run += blockDim.x)
    marks[blockIdx.x * n_runs + run] = is_near;
}
