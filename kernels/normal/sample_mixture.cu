// A component by softmax(logits), a draw from it, and that draw's log density under the mixture.
//
// Launch: a team per row. Reference: normal._reference.sample_mixture.

#include "normal/mixture.cuh"

// The draw is kept as centre + offset, so that its density is not spoilt by rounding the sum.
template <typename Real>
struct DrawnQuad {
  int component;
  Quad<Real> centre, offset, noise;

  __device__ Real score(int k, int i, Real mean, Real log_var) const {
    const Real other = standardise((centre[i] - mean) + offset[i], log_var);
    return deviance(k == component ? noise[i] : other, log_var);
  }
};

// The Gumbel-max trick: the largest of logit - log(exponential) falls on k with its probability.
template <typename Real, int Threads, bool Packed, int Width>
__device__ int choose_component(const RowMixture<Real, Threads, Packed, Width>& mixture,
                                Real largest_logit, const Draws& draws) {
  Candidate<Real, int> best = {-infinity<Real>(), 0};
#pragma unroll 1
  for (int quad = mixture.team.rank; 4 * quad < mixture.n_components; quad += Threads) {
    const Words words = draws.words(unsigned(quad), 0, kSiteComponent);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int k = 4 * quad + i;
      if (k >= mixture.n_components) break;
      const Real score =
          (mixture.logits[k] - largest_logit) - Real(kLn2) * fast_log2(exponential<Real>(words[i]));
      if (score > best.score) best = {score, k};
    }
  }
  return team_best<Threads>(best).index;
}

template <typename Real, int Threads, bool Packed, int Width>
__global__ void __launch_bounds__(kBlockSize<Threads>, kResident<Real, Threads>)
    sample_mixture(const Real* __restrict__ mean, Index mean_step,        // (rows or 1, K, D)
                   const Real* __restrict__ log_var, Index log_var_step,  // (rows or 1, K, D)
                   const Real* __restrict__ logits, Index logits_step,    // (rows or 1, K)
                   Real* __restrict__ z,                                  // (rows, D)
                   Real* __restrict__ log_q,                              // (rows,)
                   Index* __restrict__ components,                        // (rows,)
                   Index n_rows, Index n_components, Index n_dims, Index first_row, Uint64 key,
                   int* flag) {
  const RowTeam<Real, Threads, Packed> team(n_rows, n_dims);
  const Index start = team.row * n_components;
  const RowMixture<Real, Threads, Packed, Width> mixture = {
      team, mean + start * mean_step * n_dims, log_var + start * log_var_step * n_dims,
      logits + start * logits_step, int(n_components)};
  const Draws draws = {key, first_row + team.row};
  const Real largest_logit = mixture.largest_logit();
  const int component = choose_component(mixture, largest_logit, draws);

  const auto draw_at = [&](Index quad, bool first_sweep) {
    const Quad<Real> log_vars = team.load(mixture.log_vars + component * n_dims, quad);
    DrawnQuad<Real> drawn = {component, team.load(mixture.means + component * n_dims, quad)};
    drawn.noise = draw_noise<Real>(draws, quad);
    Quad<Real> draw;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      drawn.offset[i] = deviation(log_vars[i]) * drawn.noise[i];
      draw[i] = drawn.centre[i] + drawn.offset[i];
      drawn.noise[i] += 0 * draw[i];  // NaN if the draw is not finite
    }
    if (first_sweep) team.store(z + team.row * n_dims, quad, draw);
    return drawn;
  };
  const Real result = mixture.log_density(largest_logit, draw_at, flag);

  if (!team.writes_total()) return;
  log_q[team.row] = result;
  components[team.row] = component;
}
