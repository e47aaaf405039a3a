// Lays each component out as the table that gaussian/tile.cuh reads.
//
// Launch: a block per component of each member.

#include "gaussian/tile.cuh"
#include "mixture/records.cuh"

template <typename Real>
__global__ void tabulate_full(const Member* members, double* parameters,
                              Real* __restrict__ panels,  // (members, K, D + 2, width)
                              ParameterLayout layout) {
  const Member& member = members[blockIdx.x / layout.n_components];
  if (!member.waits()) return;
  const Mixture mixture(layout, parameters, member.slot);
  const Index k = blockIdx.x % layout.n_components, n_dims = layout.n_dims;
  const double *mean = mixture.mean(k), *whitener = mixture.whitener(k);
  const Index width = table_width(n_dims), size = table_size(n_dims);
  for (Index at = threadIdx.x; at < size; at += blockDim.x) {
    const Index row = at / width, i = at % width;
    panels[blockIdx.x * size + at] = i >= n_dims ? Real(0)
                                     : row == 0  ? Real(mean[i])
                                     : row == 1  ? whitening_bias<Real>(mean, whitener, n_dims, i)
                                                 : Real(whitener[i * n_dims + row - 2]);
  }
}
