// Sets a chain's initial probabilities to the stationary ones, in place.
//
// Launch: a block for each point. Reference: _latent.stationary.settle.

#include "latent/stationary.cuh"

__global__ void settle(double* points, double* scratch, Index point_size, Term initial,
                       Term transition) {
  const int n = transition.width;
  double* point = points + blockIdx.x * point_size;
  double *moves = point + transition.first_value, *first = point + initial.first_value;
  const Stationary chain = {n, moves, scratch + Index(blockIdx.x) * n * (n + 2)};
  for_entries(n, n, [&](int i, int j) { moves[2 * i * n + j] = log(chain.move(i, j)); });
  chain.find_shares();
  for_entries(n, 1, [&](int k, int) { first[k] = log(first[n + k] = chain.shares[k]); });
}
