// Copies the particles of filters that span many blocks, with their last verdicts applied.
//
// For a history, it copies them as they were weighed, and their ancestors beside them.
//
// Launch: a thread per particle, in whole blocks per filter. Reference: smc._reference.advance.

#include "smc/tiles.cuh"

template <typename Real>
__global__ void __launch_bounds__(kThreads)
    settle(const Verdict* verdicts,
           const Real* __restrict__ particles,    // (members, P, D)
           const Real* __restrict__ log_weights,  // (members, P)
           const int* __restrict__ ancestors,     // (members, P)
           Real* __restrict__ particles_out,      // (members, T, P, D), written at step i
           Real* __restrict__ log_weights_out,    // (members, T, P)
           int* __restrict__ ancestors_out,       // (members, T, P) for a history, else null
           Index n_particles, Index n_dims, Index n_steps, const Index* origin, Index i) {
  if (origin) i += *origin;
  __shared__ int parents[kThreads];
  const unsigned blocks = ceil_div(unsigned(n_particles), unsigned(kThreads));
  const Index member = blockIdx.x / blocks, from = member * n_particles;
  const int first = blockIdx.x % blocks * kThreads, p = first + threadIdx.x;
  const Index to = (member * n_steps + i) * n_particles;
  Verdict verdict = Verdict::of(verdicts, member);
  if (ancestors_out) {
    if (p < n_particles) ancestors_out[to + p] = verdict.resamples ? ancestors[from + p] : p;
    verdict.resamples = 0;
  }
  const Survivors<Real> survivors(log_weights + from, ancestors + from, verdict, n_particles);
  if (p < n_particles) {
    parents[threadIdx.x] = int(survivors.parent(p));
    log_weights_out[to + p] = survivors.log_weight(p);
  }

  // The block copies its states together, so that the accesses coalesce.
  __syncthreads();
  const unsigned width = unsigned(n_dims), count = min(int(n_particles) - first, kThreads) * width;
#pragma unroll 4
  for (unsigned at = threadIdx.x; at < count; at += kThreads) {
    particles_out[(to + first) * width + at] =
        particles[(from + parents[at / width]) * width + at % width];
  }
}
