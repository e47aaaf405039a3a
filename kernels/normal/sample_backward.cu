// The gradients for the mean and log_var of a diagonal Gaussian, from those for its draws and their
// log densities. The noise is drawn again.
//
// Launch: a team per part of a row. Reference: normal._reference.gradients.sample_backward.

#include "normal/rows.cuh"

template <typename Real, int Threads, bool Packed, bool Many, bool PathOnly>
__global__ void __launch_bounds__(kBlockSize<Threads>)
    sample_backward(const Real* __restrict__ grad_z, Index grad_z_step,          // (items or 1, D)
                    const Real* __restrict__ grad_log_q, Index grad_log_q_step,  // (items or 1,)
                    const Real* __restrict__ log_var, Index log_var_step,        // (rows or 1, D)
                    Real* __restrict__ grad_mean,                                // (teams, D)
                    Real* __restrict__ grad_log_var,                             // (teams, D)
                    Items<Many> items, Index n_dims, Uint64 key, int* flag) {
  const RowTeam<Real, Threads, Packed> team(items, n_dims);
  log_var += items.row(team.index) * log_var_step * n_dims;

#pragma unroll 1
  for (auto quad = team.first_quad(); quad < team.n_quads; quad += Threads) {
    const Quad<Real> log_vars = team.load(log_var, quad);
    Quad<Real> by_mean = {}, by_log_var = {};
#pragma unroll 1
    for (int turn = 0; turn < items.n_turns(); ++turn) {
      const Index item = items.item(team.index, turn);
      if (Many && item >= items.count()) break;
      const Quad<Real> upstream = team.load(grad_z + item * grad_z_step * n_dims, quad);
      const Real weight = grad_log_q[item * grad_log_q_step];
      const Quad<Real> noise = items.source(item, key).template noise<Real>(quad);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const PathSlopes<Real> slopes(upstream[i], weight, noise[i], log_vars[i], PathOnly);
        by_mean[i] += slopes.mean;
        by_log_var[i] += slopes.log_var + taint(log_vars[i]);
      }
    }
    team.deposit(grad_mean + team.index * n_dims, quad, by_mean, flag);
    team.deposit(grad_log_var + team.index * n_dims, quad, by_log_var, flag);
  }
}
