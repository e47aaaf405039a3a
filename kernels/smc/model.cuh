// What the filter kernels ask of a model. linear_gaussian.cuh is one, and traced.cuh the user's.
//
//   using Real;  using State = Vector<Real, kStateSize>;
//   using Datum;  kRowSize                      the data of one step is kRowSize of them
//   kLight                                      whether to unroll its code over a thread's
//   particles static Model of(parameters, exact, index)   the model of one member, from the packed
//   arrays void initial(State&, ParticleDraws) Observation observe(row, workspace)         once a
//   step, by the whole block Real advance(State&, Observation, ParticleDraws)
//       moves a particle, and gives its log weight less the observation's `log_constant`
//   void simulate(State&, double* observed, const double* covariates, ParticleDraws)
//
// Nothing that holds an array is returned by value. A large array lives in local memory, and there
// CUDA 13.0 gives a returned one the same address as other arrays that are still in use.

#pragma once

#include "distributions/draws.cuh"

constexpr unsigned kInitialStep = 0xffffffffu;

// The number of a member's first step, and how many steps it takes.
struct StepRange {
#include "gpustats.smc._records:STEP_RANGE"

  // `step_ranges` is null where all members keep the `common` time.
  __device__ static StepRange of(const StepRange* step_ranges, Index member, StepRange common) {
    return step_ranges ? step_ranges[member] : common;
  }
};

// What a run asks of all its filters.
struct Rules {
  StepRange step_range;
#include "gpustats.smc._records:RULES"

  // Whether rounding leaves room for the noise in an entry of the state; see Structure.resolution.
  template <typename Real>
  __device__ bool resolves(Real mean, Real variance, Real limit) const {
    const Real excess = fabs(mean) - limit;
    return excess <= 0 || square(excess) <= square(Real(resolution)) * variance;
  }
};
