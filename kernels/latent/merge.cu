// sums[run] = the sum of partials[ends[run - 1]], ..., partials[ends[run] - 1], in a fixed order.
//
// Launch: `Lanes` threads for each sum.

#include "common/warp.cuh"

template <int Lanes>
__global__ void merge(const double* __restrict__ partials, const Index* ends,
                      double* __restrict__ sums, Index n_runs, Index n_sums) {
  const Index place = global_thread_index() / Lanes, run = place / n_sums;
  const int lane = threadIdx.x % Lanes;
  double total = 0;
  if (run < n_runs) {
#pragma unroll 8
    for (Index part = (run ? ends[run - 1] : 0) + lane; part < ends[run]; part += Lanes) {
      total += partials[part * n_sums + place % n_sums];
    }
  }
  total = warp_reduce<Lanes>(total, Sum());
  if (run < n_runs && lane == 0) sums[place] = total;
}
