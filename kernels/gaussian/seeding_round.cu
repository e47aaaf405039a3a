// One round of k-means++: update each row's squared distance from its nearest centre, and find
// the row with the largest such distance over an exponential draw.
//
// Launch: `blocks_per_member` blocks a member, each naming one finalist.
// Reference: mixture._reference.seeding_round.

#include "common/block.cuh"
#include "common/philox.cuh"

constexpr int kThreads = 256;

template <typename Real>
__global__ void __launch_bounds__(kThreads)
    seeding_round(const Real* __restrict__ x, Index x_step,  // (members or 1, N, D)
                  const double* __restrict__ newest,  // (members, D); null in the first round
                  double* distances,                  // (members, N)
                  double* __restrict__ finalists,     // (members, blocks, 2 + D)
                  Index n_rows, Index n_dims, Index blocks_per_member, Index first_member,
                  Index first_row, Index turn, Uint64 key) {
  const Index member = blockIdx.x / blocks_per_member;
  const Draws draws = {key, first_member + member};
  x += member * x_step * n_rows * n_dims;
  distances += member * n_rows;

  const Index start = blockIdx.x % blocks_per_member * kThreads;
  Candidate<double, Index> best = {-1, start};
  for (Index row = start + threadIdx.x; row < n_rows; row += blocks_per_member * kThreads) {
    double nearest = infinity<double>();
    if (newest) {
      double distance = 0;
      for (Index j = 0; j < n_dims; ++j) {
        distance += square(x[row * n_dims + j] - newest[member * n_dims + j]);
      }
      nearest = min(distances[row], distance);
    }
    distances[row] = nearest;
    const Words words = draws.words(unsigned(first_row + row), unsigned(turn), kSiteSeeding);
    const double score = (newest ? nearest : 1) / exponential<double>(words[0]);
    if (score > best.score) best = {score, row};
  }
  best = team_best<kThreads>(best);

  double* finalist = finalists + blockIdx.x * (2 + n_dims);
  if (threadIdx.x == 0) {
    finalist[0] = best.score;
    finalist[1] = newest ? distances[best.index] : 1;
  }
  for (Index j = threadIdx.x; j < n_dims; j += kThreads) {
    finalist[2 + j] = x[best.index * n_dims + j];
  }
}
