// The coefficients and reaches of expansion.cuh. Components past the last repeat it.
//
// Launch: a block for each tile of 16 components of each member.

#include "common/block.cuh"
#include "mixture/expansion.cuh"

__global__ void __launch_bounds__(256)
    tabulate_expansion(const Member* members, double* parameters,
                       Coefficients* coefficients,  // (members, n_tiles, steps, lanes)
                       double* reaches,             // (members, n_tiles, 16)
                       ParameterLayout layout, Index n_tiles) {
  __shared__ double by_warp[kMaxWarps][16];
  const Member& member = members[blockIdx.x / n_tiles];
  if (!member.waits()) return;
  const Mixture mixture(layout, parameters, member.slot);
  const int n_dims = layout.n_dims, steps = ceil_div(n_dims, kStepColumns);
  double own_reaches[2] = {};
  for (int step = warp_index(); step < steps; step += warp_count()) {
    const int j = step * kStepColumns + lane_column();
    Coefficients own = {};
    for (int half = 0; half < 2 && j < n_dims; ++half) {
      const Index k =
          min(blockIdx.x % n_tiles * 16 + 8 * half + lane_row(), layout.n_components - 1);
      const double away = (mixture.mean(k)[j] - mixture.centre()[j]) * mixture.whitener(k)[j];
      const double ratio = mixture.whitener(k)[j] / mixture.scale()[j];
      own[half] = -2 * ratio * away, own[2 + half] = square(ratio);
      own_reaches[half] += square(away);
    }
    coefficients[(Index(blockIdx.x) * steps + step) * kWarpSize + lane_index()] = own;
  }
  for (int half = 0; half < 2; ++half) {
    const double reach = warp_reduce<4>(own_reaches[half], Sum());
    if (lane_column() == 0) by_warp[warp_index()][8 * half + lane_row()] = reach;
  }
  __syncthreads();
  if (threadIdx.x >= 16) return;
  double reach = 0;
  for (int warp = 0; warp < warp_count(); ++warp) reach += by_warp[warp][threadIdx.x];
  reaches[Index(blockIdx.x) * 16 + threadIdx.x] = reach;
}
