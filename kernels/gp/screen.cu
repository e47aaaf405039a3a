// Raises a flag if the first points may have been merged by rounding, or a first member's level is
// beyond a limit. The host then decides whether to warn, so the flag may be raised in vain but
// never missed.
//
// Launch: a block for each output of the first members, then one for each column of x that is
// screened; a thread for each point. Reference: gp._diagnosis.report_rounded_points and
// report_far_level.

#include "common/block.cuh"
#include "gpustats.gp._records:FEW_STEPS"
#include "gpustats.gp._records:POINTS_SCREENED"

struct Screening {
#include "gpustats.gp._records:Screening"
};

template <typename Stored>
__device__ bool is_coarse(const Stored* column, Index n_points, Index n_dims) {
  __shared__ Stored points[kPointsScreened];
  const Stored own = threadIdx.x < n_points ? column[threadIdx.x * n_dims] : 0;
  points[threadIdx.x] = own;
  const Stored step = Limits<Stored>::kEpsilon * block_reduce(Stored(fabs(own)), Max());

  // The first of equal points measures the gap to the next larger one.
  bool is_first = threadIdx.x < n_points;
  Stored next = infinity<Stored>();
  for (int other = 0; other < n_points; ++other) {
    is_first &= other >= threadIdx.x || points[other] != own;
    if (points[other] > own) next = min(next, points[other]);
  }
  const bool has_gap = is_first && next < infinity<Stored>();
  const int n_gaps = block_reduce(int(has_gap), Sum());
  const int n_close = block_reduce(int(has_gap && next - own <= kFewSteps * step), Sum());
  return n_gaps > 0 ? 2 * n_close > n_gaps : step > 1;
}

template <typename Stored>
__device__ double mean_of_finite(const Stored* column, Index n_rows, Index n_outputs) {
  double total = 0;
  int count = 0;
  for (Index i = threadIdx.x; i < n_rows; i += blockDim.x) {
    const Stored value = column[i * n_outputs];
    if (isfinite(value)) total += value, ++count;
  }
  return block_reduce(total, Sum()) / max(block_reduce(count, Sum()), 1);
}

template <typename Stored>
__global__ void screen(const Stored* __restrict__ x,  // (n_points or more, n_dims)
                       const Stored* __restrict__ y,  // (n_members or more, n_rows, n_outputs)
                       Index n_dims, Screening wanted, int* flag) {
  const auto [n_points, n_members, n_rows, n_outputs, limit] = wanted;
  const Index member = blockIdx.x / n_outputs, output = blockIdx.x % n_outputs;
  const bool is_odd = member < n_members
                          ? fabs(mean_of_finite(y + member * n_rows * n_outputs + output, n_rows,
                                                n_outputs)) > limit
                          : is_coarse(x + blockIdx.x - n_members * n_outputs, n_points, n_dims);
  if (is_odd && threadIdx.x == 0) raise_flag(flag);
}
