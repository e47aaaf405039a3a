// sums[b, j] = sum over p of partials[b, p, j], always in the same order.
//
// Launch: a block for each member and run of 32 columns; its warps share the partials.

#include "common/block.cuh"

__global__ void __launch_bounds__(1024)
    sum_partials(const double* __restrict__ partials,  // (members, n_partials, width)
                 double* __restrict__ sums,            // (members, width)
                 Index n_partials, Index width) {
  __shared__ double by_warp[kMaxWarps][kWarpSize];
  const Index runs = ceil_div(width, Index(kWarpSize));
  const Index member = blockIdx.x / runs;
  const Index column = blockIdx.x % runs * kWarpSize + lane_index();

  double total = 0;
  if (column < width) {
#pragma unroll 4
    for (Index p = warp_index(); p < n_partials; p += warp_count()) {
      total += partials[(member * n_partials + p) * width + column];
    }
  }
  by_warp[warp_index()][lane_index()] = total;
  __syncthreads();
  if (warp_index() > 0 || column >= width) return;
  for (int warp = 1; warp < warp_count(); ++warp) total += by_warp[warp][lane_index()];
  sums[member * width + column] = total;
}
