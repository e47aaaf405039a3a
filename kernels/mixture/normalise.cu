// Each row's peak and scale, and the window's log-likelihood. See window.cuh.
//
// Launch: 256 threads, one group. A block adds its log-likelihood to a component's place in the
// member's `n_partials` partial statistics, so there are at most n_partials * K splits.

#include "common/block.cuh"
#include "common/logsumexp.cuh"
#include "mixture/window.cuh"

// Leaves only the best components of a row in the table, and returns how many tie.
template <typename Real>
__device__ Real keep_the_best(const Window<Real>& window, int row, Real peak) {
  // A row with nothing observed ties for all equal components, whatever the rounding.
  const Real least = peak - Real(sizeof(Real) == 8 ? kTiedLogJoints : 0);
  Real ties = 0;
  window.for_components(row, [&](Index k, Real term) {
    ties += term >= least;
    window.log_joints(k)[row] = term >= least ? peak : -infinity<Real>();
  });
  return ties;
}

template <typename Real>
__global__ void __launch_bounds__(256, 4)
    normalise(const double* __restrict__ weights,  // (entries,) or null
              const Member* members, double* parameters, Real* tables, WindowPlan plan,
              double* partials,  // (members, n_partials, K, 1 + M) or null
              Index n_partials, Index hard) {
  const Window<Real> window(members, parameters, tables, plan);
  const Mixture& mixture = window.mixture;
  if (window.split * 256 >= window.n_rows) return;

  double log_likelihood = 0;
  for (int first = window.split * 256; first < window.n_rows; first += window.splits * 256) {
    const int row = first + threadIdx.x;
    const double weight = window.weight(weights, row);
    LogSumExp<Real> density;
    Real scale = 0;
    if (weight > 0) {
      window.for_components(row, [&](Index, Real term) { density.add(term); });
      const Real value = hard && density.total >= 1 ? density.largest : density.value();
      log_likelihood += weight * (value + mixture.shift());
      scale = Real(weight) / (hard ? keep_the_best(window, row, density.largest) : density.total);
    }
    window.peaks()[row] = weight > 0 ? density.largest : Limits<Real>::kHuge;
    window.scales()[row] = scale;
  }
  log_likelihood = block_reduce(log_likelihood, Sum());
  const Index place = window.position * n_partials * mixture.n_components + window.split;
  if (partials && threadIdx.x == 0) partials[place * mixture.sums_width()] += log_likelihood;
}
