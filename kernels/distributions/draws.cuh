// Where the draws of a distribution come from. Reference: distributions._noise.

#pragma once

#include "common/philox.cuh"

// The random numbers of one particle, or one row of data, at one step.
struct ParticleDraws {
  Draws draws;
  unsigned particle, step;

  __device__ Words words(int site, int attempt = 0) const {
    return draws.words(particle, step, attempt << 16 | (Site::kParticle + site));
  }
};
