// The coefficients of the features (z, z^2) and the constants, as weigh_diagonal_split reads them.
//
// Launch: a warp for each tile of 16 components of each member; `n_tiles` is even.

#include "mixture/split_diagonal.cuh"

__global__ void __launch_bounds__(kWarpSize)
    tabulate_diagonal(const Member* members, double* parameters,
                      Split<4>* coefficients,  // (members, n_tiles, stages, 2, lanes)
                      float* constants,        // (members, n_tiles, 16)
                      ParameterLayout layout, Index n_tiles) {
  const Member& member = members[blockIdx.x / n_tiles];
  if (!member.waits()) return;
  const Mixture mixture(layout, parameters, member.slot);
  const int n_dims = layout.n_dims, stages = ceil_div(n_dims, kStageColumns);
  const auto component = [&](int half) {
    return min(blockIdx.x % n_tiles * 16 + 8 * half + lane_row(), layout.n_components - 1);
  };

  double distances[2] = {};
  for (int stage = 0; stage < stages; ++stage) {
    Split<4> linear, quadratic;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Vector<float, 4> of_z = {}, of_square = {};
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const int j = stage * kStageColumns + 4 * lane_column() + e;
        if (j >= n_dims) continue;
        const double whitener = mixture.whitener(component(half))[j];
        const double away = (mixture.mean(component(half))[j] - mixture.centre()[j]) * whitener;
        const double ratio = whitener * power_of_two<double>(-exponent_of(mixture.scale()[j]));
        of_z[e] = float(kCoefficientLift * ratio * away);
        of_square[e] = float(-0.5 * kCoefficientLift * ratio * ratio);
        distances[half] += away * away;
      }
      linear.set_run(of_z, half);
      quadratic.set_run(of_square, half);
    }
    Split<4>* out = coefficients + (Index(blockIdx.x) * stages + stage) * 2 * kWarpSize;
    out[lane_index()] = linear;
    out[kWarpSize + lane_index()] = quadratic;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const double constant =
        mixture.offset(component(half)) - warp_reduce<4>(distances[half], Sum()) / 2;
    if (lane_column() == 0)
      constants[Index(blockIdx.x) * 16 + 8 * half + lane_row()] = float(constant);
  }
}
