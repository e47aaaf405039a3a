// Lays Gaussians out as the tables that tile.cuh reads.
//
// Launch: a block per Gaussian.

#include "gaussian/tile.cuh"

template <typename Real>
__global__ void tabulate(const double* __restrict__ means,      // (Gaussians, D)
                         const double* __restrict__ whiteners,  // (Gaussians, D, D)
                         Real* __restrict__ tables,             // (Gaussians, D + 2, width)
                         Index n_dims) {
  const double* mean = means + blockIdx.x * n_dims;
  const double* whitener = whiteners + blockIdx.x * n_dims * n_dims;
  const Index width = table_width(n_dims), size = table_size(n_dims);
  for (Index at = threadIdx.x; at < size; at += blockDim.x) {
    const Index row = at / width, i = at % width;
    tables[blockIdx.x * size + at] = i >= n_dims ? Real(0)
                                     : row == 0  ? Real(mean[i])
                                     : row == 1  ? whitening_bias<Real>(mean, whitener, n_dims, i)
                                                 : Real(whitener[i * n_dims + row - 2]);
  }
}
