// A filter too large for one block is cut into tiles of particles, a block to a tile.

#pragma once

#include "common/block.cuh"

constexpr int kThreads = 256;
constexpr int kOwn = 8;  // particles per thread
constexpr int kTile = kThreads * kOwn;

// What merge_tiles finds for one filter: three doubles.
struct Verdict {
  double peak;       // the largest log weight
  double total;      // of the weights over the largest
  double resamples;  // 1 or 0

  __device__ static Verdict of(const double* verdicts, Index member) {
    return reinterpret_cast<const Verdict*>(verdicts)[member];
  }
};
