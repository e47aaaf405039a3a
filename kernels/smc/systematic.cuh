// Systematic resampling in fixed point. Reference: smc._reference._systematic.
//
// Normalised weights become integers that sum to about 2^62. Their running sums are exact in any
// order, so a weight of zero has no offspring and no particle gains or loses one to rounding.

#pragma once

#include "common/philox.cuh"

// `inverse_total` normalises the weight.
template <typename Real>
__device__ Uint64 fixed_point(Real weight, Real inverse_total) {
  return Uint64(weight * (Real(0x1p62) * inverse_total));
}

// P evenly spaced teeth, at one random offset, laid over the running sums.
struct Comb {
  double scale, offset;
  int n_particles;

  __device__ Comb(Uint64 total, int n_particles, const Draws& draws, unsigned step)
      // Rounded up, so that the total always reaches the last tooth.
      : scale(n_particles * (1 + 0x1p-50) / double(total)),
        offset(uniform<double>(draws.words(0, step, kSiteResampling)[0])),
        n_particles(n_particles) {}

  // The number of offspring of all the particles that make up this running sum.
  __device__ int offspring(Uint64 running) const {
    return min(int(double(running) * scale + offset), n_particles);
  }
};
