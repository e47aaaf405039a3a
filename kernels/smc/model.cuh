// What the filter kernels ask of a model. linear_gaussian.cuh is one.
//
//   using Real;  using State = Vector<Real, kStateSize>;
//   kStateSize, kObservationSize
//   static Model of(parameters, exact, index)   the model of one member, from the packed arrays
//   State initial(ParticleDraws)
//   State transition(State, ParticleDraws)
//   Observation observe(values, workspace)      once a step, by the whole block
//   Real log_weight(State, Observation)         less the observation's `log_constant`

#pragma once

#include "common/philox.cuh"

constexpr unsigned kInitialStep = 0xffffffffu;

// The random numbers of one particle at one step.
struct ParticleDraws {
  Draws draws;
  unsigned particle, step;

  // Normals 4 * quad, ..., 4 * quad + 3.
  template <typename Real>
  __device__ Vector<Real, 4> normal_quad(int quad) const {
    return normals<Real>(draws.words(particle, step, kSiteParticle + quad));
  }
};
