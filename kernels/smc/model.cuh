// What the filter kernels ask of a model. linear_gaussian.cuh is one.
//
//   using Real;  using State = Vector<Real, kStateSize>;
//   kStateSize, kObservationSize
//   static Model of(parameters, exact, index)   the model of one member, from the packed arrays
//   void initial(State&, ParticleDraws)
//   void transition(State&, ParticleDraws)
//   Observation observe(values, workspace)      once a step, by the whole block
//   Real log_weight(State, Observation)         less the observation's `log_constant`
//   bool resolves(State)                        whether rounding leaves room for the noise
//
// Nothing that holds an array is returned by value. A large array lives in local memory, and there
// CUDA 13.0 gives a returned one the same address as other arrays that are still in use.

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
