// Screens the data of a call that has no launch of `on_chip` to do so.
//
// Launch: `Screening::n_blocks`. Reference: see screening.cuh.

#include "gp/screening.cuh"

template <typename Stored>
__global__ void screen(const Stored* __restrict__ x, const Stored* __restrict__ y, Index n_dims,
                       Screening wanted, int* flag) {
  wanted.run(x, y, n_dims, flag);
}
