// The inverse of each full covariance, from its whitener.
//
// Launch: a block for each component of each member.

#include "mixture/records.cuh"

__global__ void tabulate_precisions(const Member* members, double* parameters,
                                    double* __restrict__ precisions,  // (members, K, D, D)
                                    ParameterLayout layout) {
  const Mixture mixture(layout, parameters, members[blockIdx.x / layout.n_components].slot);
  const double* whitener = mixture.whitener(blockIdx.x % layout.n_components);
  const int n = layout.n_dims;
  for (int at = threadIdx.x; at < n * n; at += blockDim.x) {
    const int a = at / n, b = at % n;
    double total = 0;
    for (int i = max(a, b); i < n; ++i) total += whitener[i * n + a] * whitener[i * n + b];
    precisions[Index(blockIdx.x) * n * n + at] = total;
  }
}
