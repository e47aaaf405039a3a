// A Gaussian's entropy, log det L + D (1 + log 2 pi) / 2; or given `grad`, its gradient.
//
// Launch: a thread group per row. Reference: _reparameterised._reference.closed_forms.

#include "normal/factor.cuh"

template <typename Real, int Threads>
__global__ void __launch_bounds__(kBlockSize<Threads>)
    entropy(const Real* __restrict__ grad, Index grad_step,  // (rows or 1,), or null
            const Real* __restrict__ scale, Index full,      // (rows, D, D) if full, else (rows, D)
            Real* __restrict__ result,                       // (rows,), or shaped like `scale`
            Items<false> items, Index n_dims, int* flag) {
  const ThreadGroup<Threads> thread_group(items);
  const int n = int(n_dims);
  const auto factor = Factor<Real, Threads>{scale, n, bool(full)} + thread_group.index;
  if (flag) factor.inspect(flag);
  if (!grad) {
    const double value = factor.log_determinant() + 0.5 * (1 + kLog2Pi) * n;
    if (thread_group.writes_total()) result[thread_group.index] = value;
    return;
  }
  if (!thread_group.live) return;
  const Gradient<Real, Threads> gradient = {result + thread_group.index * factor.size(), flag};
  const double upstream = grad[thread_group.index * grad_step];
  gradient.clear(full ? n : 1, n);
  for_own<Threads>(n, [&](int j) {
    gradient.add(full ? j * (n_dims + 1) : j, upstream / (full ? factor.at(j, j) : 2));
  });
}
