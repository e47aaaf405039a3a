// One row's mixture of diagonal Gaussians, as the team that shares the row sees it.

#pragma once

#include "common/logsumexp.cuh"
#include "normal/rows.cuh"

// Blocks per multiprocessor. Left alone, the compiler spends so many registers that too few warps
// are left to hide the wait for memory.
template <typename Real, int Threads>
constexpr int kResident = Threads > kWarpSize ? 1 : 16 / sizeof(Real);

// `Width` components are scored in one sweep over the row. Their loads are in flight together, and
// a sampler draws its noise again for each sweep instead of storing it.
template <typename Real, int Threads, bool Packed, int Width>
struct RowMixture {
  const RowTeam<Real, Threads, Packed>& team;
  const Real* means;     // (K, D)
  const Real* log_vars;  // (K, D)
  const Real* logits;    // (K,)
  int n_components;

  __device__ Real largest_logit() const {
    Real largest = -infinity<Real>();
#pragma unroll 1
    for (int k = team.rank; k < n_components; k += Threads) largest = max(largest, logits[k]);
    return team_reduce<Threads>(largest, Max());
  }

  // The log density at a point. `point_at(quad, first_sweep)` returns a quad of the point, whose
  // `score(k, i, mean, log_var)` is the deviance of entry i under component k.
  template <typename PointAt>
  __device__ Real log_density(Real largest_logit, PointAt point_at, int* flag) const {
    LogSumExp<Real> density;
    Real normaliser = 0;
    bool finite = true;
#pragma unroll 1
    for (int first = 0; first < n_components; first += Width) {
      double totals[Width] = {};
      sweep(first, point_at, totals);
#pragma unroll
      for (int u = 0; u < Width; ++u) {
        if (first + u >= n_components) break;
        const Real total = team.sum(totals[u]);
        const Real logit = logits[first + u] - largest_logit;
        density.add(logit - Real(0.5) * total);
        normaliser += fast_exp(logit);
        finite &= isfinite(total);
      }
    }
    const Real result = density.value() - log(normaliser);
    if (team.writes_total() && !(finite && isfinite(result))) raise_flag(flag);
    return result;
  }

 private:
  template <typename PointAt>
  __device__ void sweep(int first, PointAt point_at, double (&totals)[Width]) const {
#pragma unroll 1
    for (auto quad = team.rank; quad < team.n_quads; quad += Threads) {
      Quad<Real> mean[Width], log_var[Width];
#pragma unroll
      for (int u = 0; u < Width; ++u) {
        const Index offset = Index(min(first + u, n_components - 1)) * team.n_dims;
        mean[u] = team.load(means + offset, quad);
        log_var[u] = team.load(log_vars + offset, quad);
      }
      const auto point = point_at(quad, first == 0);
#pragma unroll
      for (int u = 0; u < Width; ++u) {
        Real part = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (team.holds(quad, i)) part += point.score(first + u, i, mean[u][i], log_var[u][i]);
        }
        totals[u] += part;
      }
    }
  }
};
