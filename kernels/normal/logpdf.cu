// The log density of each row of z under a diagonal Gaussian. NaN in z is marginalised.
//
// Launch: a team per row. Reference: normal._reference.logpdf.

#include "normal/rows.cuh"

template <typename Real, int Threads, bool Packed>
__global__ void __launch_bounds__(kBlockSize<Threads>)
    logpdf(const Real* __restrict__ z, Index z_step,              // (rows or 1, D)
           const Real* __restrict__ mean, Index mean_step,        // (rows or 1, D)
           const Real* __restrict__ log_var, Index log_var_step,  // (rows or 1, D)
           Real* __restrict__ log_density,                        // (rows,)
           Index n_rows, Index n_dims, int* flag) {
  const RowTeam<Real, Threads, Packed> team(n_rows, n_dims);
  z += team.row * z_step * n_dims;
  mean += team.row * mean_step * n_dims;
  log_var += team.row * log_var_step * n_dims;

  double total = 0;
#pragma unroll 2
  for (auto quad = team.rank; quad < team.n_quads; quad += Threads) {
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
  log_density[team.row] = result;
  if (!isfinite(result)) raise_flag(flag);
}
