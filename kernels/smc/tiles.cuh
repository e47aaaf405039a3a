// A filter too large for one block is cut into tiles of particles, a block to a tile.
//
// Between steps its particles lie as they were weighed. Whatever reads them next applies the step's
// Verdict: it follows the ancestors, or else normalises the weights.

#pragma once

#include "common/block.cuh"

constexpr int kThreads = 128;
constexpr int kOwn = 8;  // particles per thread
constexpr int kTile = kThreads * kOwn;

// The rows of a filter's (3 + 2 D, tiles) partials. Sums are of weights over the tile's largest.
// After the first three come each dimension's mean and variance.
constexpr int kPeakRow = 0, kTotalRow = 1, kSquaresRow = 2, kMomentRows = 3;

// What merge_tiles finds for one filter.
struct Verdict {
  double peak;       // the largest log weight
  double total;      // of the weights over the largest
  double resamples;  // 1 or 0

  // `verdicts` is null before the first step.
  __device__ static Verdict of(const Verdict* verdicts, Index member) {
    return verdicts ? verdicts[member] : Verdict{0, 1, 0};
  }
};

// One filter's particles as its last verdict leaves them.
template <typename Real>
struct Survivors {
  const Real* log_weights;
  const int* ancestors;
  bool resampled;
  Real peak, shift;

  __device__ Survivors(const Real* log_weights, const int* ancestors, Verdict verdict,
                       Index n_particles)
      : log_weights(log_weights),
        ancestors(ancestors),
        resampled(verdict.resamples),
        peak(verdict.peak),
        shift(log(Real(resampled           ? n_particles
                       : verdict.total > 0 ? verdict.total
                                           : 1))) {}

  __device__ Index parent(int p) const { return resampled ? ancestors[p] : p; }
  __device__ Real log_weight(int p) const {
    return (resampled ? 0 : log_weights[p] - peak) - shift;
  }
};
