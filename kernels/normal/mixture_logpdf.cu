// The log density of each row of z under a mixture of diagonal Gaussians. NaN in z is marginalised.
//
// Launch: a team per row. Reference: normal._reference.mixture_logpdf.

#include "normal/mixture.cuh"

template <typename Real>
struct ObservedQuad {
  Quad<Real> z;

  __device__ Real score(int, int i, Real mean, Real log_var) const {
    return observed_deviance(z[i], mean, log_var);
  }
};

template <typename Real, int Threads, bool Packed, int Width>
__global__ void __launch_bounds__(kBlockSize<Threads>, kResident<Real, Threads>)
    mixture_logpdf(const Real* __restrict__ z, Index z_step,              // (rows or 1, D)
                   const Real* __restrict__ mean, Index mean_step,        // (rows or 1, K, D)
                   const Real* __restrict__ log_var, Index log_var_step,  // (rows or 1, K, D)
                   const Real* __restrict__ logits, Index logits_step,    // (rows or 1, K)
                   Real* __restrict__ log_density,                        // (rows,)
                   Index n_rows, Index n_components, Index n_dims, int* flag) {
  const RowTeam<Real, Threads, Packed> team(n_rows, n_dims);
  const Index start = team.row * n_components;
  const RowMixture<Real, Threads, Packed, Width> mixture = {
      team, mean + start * mean_step * n_dims, log_var + start * log_var_step * n_dims,
      logits + start * logits_step, int(n_components)};
  const auto point_at = [&](Index quad, bool) {
    return ObservedQuad<Real>{team.load(z + team.row * z_step * n_dims, quad)};
  };
  const Real result = mixture.log_density(mixture.largest_logit(), point_at, flag);
  if (team.writes_total()) log_density[team.row] = result;
}
