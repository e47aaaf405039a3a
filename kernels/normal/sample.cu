// z = mean + exp(log_var / 2) * noise, and the log density of that draw.
//
// Launch: a thread group per item. Reference: _reparameterised._reference.draws.sample.

#include "normal/rows.cuh"

// Quads that a thread loads before it uses any, to keep the memory bus busy.
constexpr int kQuadsInFlight = 2;

template <typename Real, int Threads, bool Packed, bool Many>
__global__ void __launch_bounds__(kBlockSize<Threads>)
    sample(const Real* __restrict__ mean, Index mean_step,        // (rows or 1, D)
           const Real* __restrict__ log_var, Index log_var_step,  // (rows or 1, D)
           Real* __restrict__ z,                                  // (items, D)
           Real* __restrict__ log_q,                              // (items,)
           Items<Many> items, Index n_dims, Uint64 key, int* flag) {
  const RowThreadGroup<Real, Threads, Packed> thread_group(items, n_dims);
  const Source source = items.source(thread_group.index, key);
  mean += items.row(thread_group.index) * mean_step * n_dims;
  log_var += items.row(thread_group.index) * log_var_step * n_dims;
  z += thread_group.index * n_dims;

  double total = 0;
#pragma unroll 1
  for (auto first = thread_group.first_quad(); first < thread_group.n_quads;
       first += kQuadsInFlight * Threads) {
    Quad<Real> means[kQuadsInFlight], log_vars[kQuadsInFlight];
#pragma unroll
    for (int u = 0; u < kQuadsInFlight; ++u) {
      const auto quad = min(first + u * Threads, thread_group.n_quads - 1);
      means[u] = thread_group.load(mean, quad);
      log_vars[u] = thread_group.load(log_var, quad);
    }
    Real part = 0;
#pragma unroll
    for (int u = 0; u < kQuadsInFlight; ++u) {
      const auto quad = first + u * Threads;
      if (quad >= thread_group.n_quads) break;
      const Quad<Real> noise = source.noise<Real>(quad);
      Quad<Real> draw;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        draw[i] = means[u][i] + deviation(log_vars[u][i]) * noise[i];
        if (thread_group.holds(quad, i))
          part += deviance(noise[i], log_vars[u][i]) + taint(draw[i]);
      }
      thread_group.store(z, quad, draw);
    }
    total += part;
  }

  const Real result = Real(-0.5) * thread_group.sum(total);
  if (!thread_group.writes_total()) return;
  log_q[thread_group.index] = result;
  if (!isfinite(result)) raise_flag(flag);
}
