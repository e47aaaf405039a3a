// Cholesky's factors in place, 32 columns at a time, for a batch of matrices that outgrow the chip.
// The tiles of 32 x 32 above the diagonal are left as they are.
//
// Launch: a block of 128 threads for each matrix. Reference: gp._reference.algebra.factor.

#include "gp/substitution.cuh"

template <typename Real>
__global__ void __launch_bounds__(kRows, 3) factor_in_steps(Real* matrices,  // (tasks, size, size)
                                                            Index size) {
  __shared__ Room<Real> room;
  matrices += blockIdx.x * size * size;
#pragma unroll 1
  for (int j = 0; j < size; j += kStep) {
#pragma unroll 1
    for (int top = j; top < size; top += kRows) {
      const int height = min(int(size) - top, kRows);
      substitute_step(room, matrices, matrices + top * size, size, height, 0, j, top == j);
      __syncthreads();
    }
  }
}
