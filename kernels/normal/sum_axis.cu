// sums[o, part, j] = the sum of values[o, i, j] over the i of that part, in float64 and always in
// the same order. Part p has every i whose quotient by `depth` leaves p when divided by n_parts.
//
// Launch: `width` x `depth` threads, both powers of two, for each run of `width` sums.
// Reference: _reparameterised._reference.sum_axis.

#include "normal/items.cuh"

constexpr int kSumThreads = 256;

template <typename Value, typename Total>
__global__ void __launch_bounds__(kSumThreads)
    sum_axis(const Value* __restrict__ values,  // (n_outer, length, n_inner)
             Total* __restrict__ sums,          // (n_outer, n_parts, n_inner)
             Index n_outer, Index length, Index n_inner, Index n_parts, Index width, Index depth,
             int* flag) {
  __shared__ double totals[kSumThreads];
  const int across = int(width), down = int(depth), level = threadIdx.x / across % down;
  const Index group = global_thread_index() / (across * down), runs = ceil_div(n_inner, width);
  const Index column = group % runs * across + threadIdx.x % across;
  const Index part = group / runs % n_parts, outer = group / runs / n_parts;
  const bool live = outer < n_outer && column < n_inner;

  double total = 0;
  if (live) {
#pragma unroll 8
    for (Index i = part * down + level; i < length; i += n_parts * down) {
      total += values[(outer * length + i) * n_inner + column];
    }
  }
  for (int half = down / 2; half > 0; half /= 2) {
    totals[threadIdx.x] = total;
    __syncthreads();
    if (level < half) total += totals[threadIdx.x + half * across];
    __syncthreads();
  }
  if (!live || level > 0) return;
  const Total result = Total(total);
  sums[(outer * n_parts + part) * n_inner + column] = result + taint(result);
  if (!isfinite(result)) raise_flag(flag);
}
