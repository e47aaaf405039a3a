// Forward substitution, in place, on the entries first, ..., last - 1 of rows from which the
// earlier entries' terms have been subtracted: row <- L^-1 row.
//
// Launch: a block for each 128 rows. Reference: gp._reference.algebra.whiten.

#include "gp/substitution.cuh"

template <typename Real>
__global__ void __launch_bounds__(kRows, sizeof(Real) == 4 ? 4 : 3)
    substitute(const Real* __restrict__ factors,  // (tasks, size, size)
               Real* rows,                        // (tasks, all_rows, size)
               Index size, Index all_rows, Index n_rows, Index first, Index last,
               Index triangular,  // whether row i is zero before its entry i
               Index blocks_per_task) {
  __shared__ Room<Real> room;
  const Index position = blockIdx.x / unsigned(blocks_per_task);
  const int top = blockIdx.x % unsigned(blocks_per_task) * kRows;
  const int height = min(int(n_rows - top), kRows), start = max(int(first), triangular ? top : 0);
  factors += position * size * size, rows += (position * all_rows + top) * size;

#pragma unroll 1
  for (int j = start; j < last; j += kStep) {
    substitute_step(room, factors, rows, size, height, start, j, false);
  }
}
