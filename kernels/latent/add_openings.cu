// Adds to the counts of a stationary chain's moves what its first rows say of them, in place.
//
// Launch: a block for each point. Reference: _latent.stationary.add_openings.

#include "latent/stationary.cuh"

__global__ void add_openings(const double* __restrict__ points, double* scratch, Index point_size,
                             Term initial, Term transition, double* all_sums, Index n_sums) {
  const int n = transition.width;
  const Stationary chain = {n, points + blockIdx.x * point_size + transition.first_value,
                            scratch + Index(blockIdx.x) * n * (n + 2)};
  double* sums = all_sums + blockIdx.x * n_sums;
  chain.find_shares();
  chain.find_worth(sums + initial.first_sum);
  for_entries(n, 1, [&](int i, int) {
    double least = infinity<double>();
    for (int j = 0; j < n; ++j) least = chain.move(i, j) > 0 ? min(least, chain.worth[j]) : least;
    for (int j = 0; j < n; ++j) {
      const double rate = chain.shares[i] * (chain.worth[j] - least);
      sums[transition.first_sum + i * n + j] += chain.move(i, j) * rate;
    }
  });
}
