// The gradients for the points, mean and log_var of a diagonal Gaussian's log density.
//
// Launch: a team per part of a row. Reference: normal._reference.gradients.logpdf_backward.

#include "normal/mixture.cuh"

template <typename Real, int Threads, bool Packed, bool Many>
__global__ void __launch_bounds__(kBlockSize<Threads>)
    logpdf_backward(const Real* __restrict__ grad, Index grad_step,        // (items or 1,)
                    const Real* __restrict__ z, Index z_step,              // (items or 1, D)
                    const Real* __restrict__ mean, Index mean_step,        // (rows or 1, D)
                    const Real* __restrict__ log_var, Index log_var_step,  // (rows or 1, D)
                    Real* __restrict__ grad_z,                             // (items, D)
                    Real* __restrict__ grad_mean,                          // (teams, D)
                    Real* __restrict__ grad_log_var,                       // (teams, D)
                    Items<Many> items, Index n_dims, int* flag) {
  const RowTeam<Real, Threads, Packed> team(items, n_dims);
  mean += items.row(team.index) * mean_step * n_dims;
  log_var += items.row(team.index) * log_var_step * n_dims;

  Real suspect = 0;
#pragma unroll 1
  for (auto quad = team.first_quad(); quad < team.n_quads; quad += Threads) {
    const Quad<Real> means = team.load(mean, quad), log_vars = team.load(log_var, quad);
    Quad<Real> by_mean = {}, by_log_var = {};
#pragma unroll 1
    for (int turn = 0; turn < items.n_turns(); ++turn) {
      const Index item = items.item(team.index, turn);
      if (Many && item >= items.count()) break;
      const ObservedQuad<Real> point = {team.load(z + item * z_step * n_dims, quad)};
      const Real weight = grad[item * grad_step];
      Quad<Real> by_z;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Slopes<Real> slopes = point.slopes(i, weight, means[i], log_vars[i]);
        by_z[i] = -slopes.mean;
        by_mean[i] += slopes.mean;
        by_log_var[i] += slopes.log_var;
        suspect += taint(point.score(0, i, means[i], log_vars[i]) + weight);
      }
      team.deposit(grad_z + item * n_dims, quad, by_z, flag);
    }
    team.deposit(grad_mean + team.index * n_dims, quad, by_mean, flag);
    team.deposit(grad_log_var + team.index * n_dims, quad, by_log_var, flag);
  }
  if (isnan(suspect)) raise_flag(flag);
}
