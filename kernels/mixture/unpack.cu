// The parameters as users see them, and which components may be degenerate. It errs towards
// suspicion: mixture/_diagnosis.py looks closely at those members, and at no others.
//
// Launch: a warp per component of each member. Reference: mixture._reference.unpack.

#include "common/warp.cuh"
#include "mixture/records.cuh"

// A little wider than the limits of _diagnosis.py.
constexpr double kEmptyRows = 2e-3, kSame = 2e-2, kRounding = 1e-13, kFloorShare = 0.4;

// This lane's part of the trace of floor / covariance, which bounds each of its eigenvalues.
__device__ double floor_share(const Mixture& mixture, Index k, const double* variances,
                              double reg_covar) {
  double trace = 0;
  for (unsigned at = lane_index(); at < mixture.matrix_size(); at += kWarpSize) {
    const unsigned j = at % unsigned(mixture.n_dims);
    const double floor = reg_covar * (variances ? variances[j] : 1);
    trace += square(mixture.whitener(k)[at]) * max(floor, square(kRounding * mixture.mean(0)[j]));
  }
  return trace;
}

// Whether one of this lane's earlier components has nearly the same mean.
__device__ bool has_neighbour(const Mixture& mixture, Index k) {
  const Index stride = mixture.diagonal ? 1 : mixture.n_dims + 1;
  for (Index other = lane_index(); other < k; other += kWarpSize) {
    Index j = 0;
    while (j < mixture.n_dims && square(mixture.mean(k)[j] - mixture.mean(other)[j]) <
                                     square(kSame) * mixture.covariance(k)[j * stride]) {
      ++j;
    }
    if (j == mixture.n_dims) return true;
  }
  return false;
}

__global__ void __launch_bounds__(128)
    unpack(double* parameters,                    // (members, size)
           const double* __restrict__ variances,  // (members, D) or null
           double* __restrict__ out,  // suspects, log weights, means and covariances of all members
           ParameterLayout layout, Index n_members, Index least_rows, double reg_covar) {
  const Index own = global_thread_index() / kWarpSize, all = n_members * layout.n_components;
  if (own >= all) return;
  const Index position = own / layout.n_components, k = own % layout.n_components;
  const Mixture mixture(layout, parameters, position);

  double* means = out + 2 * all + own * layout.n_dims;
  for (Index j = lane_index(); j < layout.n_dims; j += kWarpSize) means[j] = mixture.mean(k)[j];
  const Index size = layout.diagonal && layout.pooled ? 1 : layout.matrix_size();
  double* covariance = out + all * (2 + layout.n_dims) + (layout.tied() ? position : own) * size;
  double trace = 0;
  if (k < layout.n_matrices()) {
    for (Index at = lane_index(); at < size; at += kWarpSize)
      covariance[at] = mixture.covariance(k)[at];
    trace = floor_share(mixture, k, variances ? variances + position * layout.n_dims : nullptr,
                        reg_covar);
  }
  const bool floored = warp_reduce(trace, Sum()) > kFloorShare;
  const bool crowded = __any_sync(kAllLanes, has_neighbour(mixture, k));
  if (lane_index() > 0) return;
  out[own] = floored || crowded || exp(mixture.log_weight(k)) * least_rows < kEmptyRows;
  out[all + own] = mixture.log_weight(k);
}
