// Resampling in fixed point. Reference: smc._reference.resampling.
//
// Normalised weights become integers that sum to about 2^62. Their running sums are exact in any
// order, so a weight of zero has no offspring and no particle gains or loses one to rounding.

#pragma once

#include "common/block.cuh"
#include "common/philox.cuh"
#include "common/search.cuh"

enum {
#include "gpustats.smc._records:Method"
};

// `inverse_total` normalises the weight.
template <typename Real>
__device__ Uint64 fixed_point(Real weight, Real inverse_total) {
  return Uint64(weight * (Real(0x1p62) * inverse_total));
}

// Systematic resampling: P evenly spaced teeth, at one random offset, laid over the running sums.
struct Comb {
  double scale, offset;
  int n_particles;

  __device__ Comb(Uint64 total, int n_particles, const Draws& draws, unsigned step)
      // Rounded up, so that the total always reaches the last tooth.
      : scale(n_particles * (1 + 0x1p-50) / double(total)),
        offset(uniform<double>(draws.words(0, step, Site::kResampling)[0])),
        n_particles(n_particles) {}

  // The number of offspring of all the particles that make up this running sum.
  __device__ int offspring(Uint64 running) const {
    return min(int(double(running) * scale + offset), n_particles);
  }
};

// Each thread has some consecutive slots. A slot that starts a particle's offspring is marked with
// that particle, and the others are zero. A running maximum leaves every slot's ancestor.
template <int Slots, int MaxWarps>
__device__ void spread_marks(int (&marks)[Slots], int (&scratch)[MaxWarps]) {
#pragma unroll
  for (int u = 1; u < Slots; ++u) marks[u] = max(marks[u], marks[u - 1]);
  const int earlier = block_scan(marks[Slots - 1], Max(), scratch).before;
#pragma unroll
  for (int u = 0; u < Slots; ++u) marks[u] = max(marks[u], earlier);
}

// What a particle adds to the running sums. Only residual resampling gives copies for certain.
struct Share {
  Uint64 chance, copies;
};

// A new particle's ancestor is the first whose running sum, of copies or of chances, passes `sum`.
struct Tooth {
  bool among_copies;
  Uint64 sum;
};

// The other methods, in which each new particle has a random number of its own.
struct Lottery {
  int method, n_particles;
  Draws draws;
  unsigned step;

  template <typename Real>
  __device__ Share share(Real weight, double total) const {
    if (method != kResidual) return {fixed_point(weight, Real(1 / total)), 0};
    // The allowance gives equal weights one copy each, however they round.
    const double expected = weight * (n_particles / total), copies = floor(expected + 0x1p-31);
    return {Uint64(max(expected - copies, 0.0) * 0x1p32), Uint64(copies)};
  }

  __device__ Tooth tooth(int slot, Share total) const {
    if (slot < total.copies || total.chance == 0)
      return {true, min(Uint64(slot), total.copies - 1)};
    const Words words = draws.words(slot, step, Site::kResampling);
    double place = (words[0] + uniform<double>(words[1])) * 0x1p-32;
    if (method == kStratified) place = (slot + place) / n_particles;
    return {false, min(Uint64(place * double(total.chance)), total.chance - 1)};
  }
};
