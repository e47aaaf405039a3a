// The log density of each point under a diagonal Gaussian. NaN in z is marginalised.
//
// Launch: a team per item. Reference: normal._reference.draws.logpdf.

#include "normal/rows.cuh"

template <typename Real, int Threads, bool Packed, bool Many>
__global__ void __launch_bounds__(kBlockSize<Threads>)
    logpdf(const Real* __restrict__ z, Index z_step,              // (items or 1, D)
           const Real* __restrict__ mean, Index mean_step,        // (rows or 1, D)
           const Real* __restrict__ log_var, Index log_var_step,  // (rows or 1, D)
           Real* __restrict__ log_density,                        // (items,)
           Items<Many> items, Index n_dims, int* flag) {
  const RowTeam<Real, Threads, Packed> team(items, n_dims);
  z += team.index * z_step * n_dims;
  mean += items.row(team.index) * mean_step * n_dims;
  log_var += items.row(team.index) * log_var_step * n_dims;

  double total = 0;
#pragma unroll 2
  for (auto quad = team.first_quad(); quad < team.n_quads; quad += Threads) {
    const Quad<Real> point = team.load(z, quad);
    const Quad<Real> means = team.load(mean, quad), log_vars = team.load(log_var, quad);
    Real part = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (team.holds(quad, i)) part += observed_deviance(point[i], means[i], log_vars[i]);
    }
    total += part;
  }

  const Real result = Real(-0.5) * team.sum(total);
  if (!team.writes_total()) return;
  log_density[team.index] = result;
  if (!isfinite(result)) raise_flag(flag);
}
