// The product of each run of matrices, with its largest entry moved to its scale.
//
// Launch: a block a run, with a thread for each entry. Reference: hmm._reference.multiply.

#include "hmm/log_products.cuh"

template <int PathRule, int States>
__global__ void __launch_bounds__(ceil_div(States* States, kWarpSize) * kWarpSize)
    multiply(const Run* __restrict__ runs,
             const double* __restrict__ matrices,  // (matrices, S, S)
             const double* __restrict__ scales,    // (matrices,) or null
             double* __restrict__ products, double* __restrict__ product_scales) {
  constexpr int kSize = States * States;
  __shared__ double left[kSize], right[kSize];
  const Run run = runs[blockIdx.x];
  const bool owner = threadIdx.x < kSize;
  const int at = owner ? threadIdx.x : 0, i = at / States, j = at % States;
  const auto fetch = [&](Index m) {
    return matrices[(run.first + min(m, run.count - 1)) * kSize + at];
  };

  double product = fetch(0), ahead = fetch(1), scale = scales ? scales[run.first] : 0;
  for (Index m = 1; m < run.count; ++m) {
    if (owner) left[at] = product, right[at] = ahead;
    ahead = fetch(m + 1);
    if (scales) scale += scales[run.first + m];
    __syncthreads();
    product = combine<PathRule, States>(
        [&](int k) { return left[i * States + k] + right[k * States + j]; });
    __syncthreads();
  }
  const double level = level_of(block_reduce(product, Max()));
  if (owner) products[Index(blockIdx.x) * kSize + at] = product - level;
  if (threadIdx.x == 0) product_scales[blockIdx.x] = scale + level;
}
