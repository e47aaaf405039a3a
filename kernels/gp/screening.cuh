// Raises the call's hint if the first points may have been merged by rounding, or a first member's
// level is beyond a limit. The host then decides whether to warn, so the hint may be raised in vain
// but never missed. Reference: gp._diagnosis.report_rounded_points and report_far_level.

#pragma once

#include "common/block.cuh"
#include "gpustats.gp._records:FEW_STEPS"

struct Screening {
#include "gpustats.gp._records:Screening"

  // One for each output of the first members, then one for each column of x that is screened.
  __device__ unsigned n_blocks(int n_dims) const {
    return n_members * n_outputs + (n_points > 0 ? n_dims : 0);
  }

  // For each of those blocks. x is (n_points or more, n_dims), and y is (n_members or more, n_rows,
  // n_outputs).
  template <typename Stored>
  __device__ void run(const Stored* x, const Stored* y, int n_dims, int* flag) const {
    const unsigned member = blockIdx.x / unsigned(n_outputs);
    const unsigned output = blockIdx.x % unsigned(n_outputs);
    const bool is_odd = member < n_members
                            ? is_far(y + member * n_rows * n_outputs + output)
                            : is_coarse(x + blockIdx.x - n_members * n_outputs, n_dims);
    if (is_odd && threadIdx.x == 0) raise_flag(flag + 1);
  }

 private:
  template <typename Stored>
  __device__ bool is_coarse(const Stored* column, int n_dims) const {
    Stored largest = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < n_points; i += blockDim.x) {
      largest = max(largest, Stored(fabs(column[i * n_dims])));
    }
    const Stored step = Limits<Stored>::kEpsilon * block_reduce(largest, Max());

    // The first of equal points measures the gap to the next larger one.
    int n_gaps = 0, n_close = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < n_points; i += blockDim.x) {
      const Stored own = column[i * n_dims];
      Stored next = infinity<Stored>();
      bool is_first = true;
#pragma unroll 4
      for (int other = 0; other < int(n_points); ++other) {
        const Stored point = column[other * n_dims];
        is_first &= other >= i || point != own;
        if (point > own) next = min(next, point);
      }
      n_gaps += is_first && next < infinity<Stored>();
      n_close += is_first && next - own <= kFewSteps * step;
    }
    n_gaps = block_reduce(n_gaps, Sum());
    return n_gaps > 0 ? 2 * block_reduce(n_close, Sum()) > n_gaps : step > 1;
  }

  template <typename Stored>
  __device__ bool is_far(const Stored* column) const {
    double total = 0;
    int count = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < n_rows; i += blockDim.x) {
      const Stored value = column[i * n_outputs];
      if (isfinite(value)) total += value, ++count;
    }
    return fabs(block_reduce(total, Sum())) > limit * max(block_reduce(count, Sum()), 1);
  }
};
