// A model of the user's, from the struct of Functions that smc._tracing.source writes.
//
// Each of the four functions is a struct. Its `prepare` works out in float64 all that is the same
// for every particle, and its call operator does the rest.
//
// Counts are doubles. In float32 a State holds each in two parts: the nearest float in the count's
// own place, and the remainder after all the entries. Last come the cosine and sine of each angle,
// whose moments give its circular ones.

#pragma once

#include "distributions/samplers.cuh"
#include "smc/model.cuh"

template <typename Real>
__device__ double load_count(const Real* state, int high, int low) {
  return sizeof(Real) == 4 ? double(state[high]) + double(state[low]) : state[high];
}

template <typename Real>
__device__ void store_count(Real* state, int high, int low, double count) {
  state[high] = Real(count);
  if constexpr (sizeof(Real) == 4) state[low] = Real(count - double(Real(count)));
}

template <typename Functions, typename Real>
__device__ void store_unit(Real* state, int entry, int angle) {
  const int at = Functions::kEntries + (sizeof(Real) == 4) * Functions::kCounts + 2 * angle;
  state[at] = cos(state[entry]), state[at + 1] = sin(state[entry]);
}

template <typename Functions>
struct Traced {
  using Real = typename Functions::Real;
  using Advance = typename Functions::Advance;
  using Datum = double;
  static constexpr int kStateSize =
      Functions::kEntries + (sizeof(Real) == 4) * Functions::kCounts + 2 * Functions::kAngles;
  static constexpr int kRowSize = sizeof(Advance) / sizeof(Datum);
  static constexpr int kParameters = Functions::kParameters, kColumns = Functions::kColumns;
  static constexpr bool kLight = Functions::kLight;
  using State = Vector<Real, kStateSize>;

  const double* parameters;

  struct Observation {
    const Advance* advance;
    static constexpr double log_constant = 0;
  };

  __device__ static Traced of(const Real*, const double* parameters, Index index) {
    return {parameters + index * kParameters};
  }

  __device__ void initial(State& state, const ParticleDraws& draws) const {
    typename Functions::Initial function;
    function.prepare(parameters, nullptr, 0);
    function(state.values, draws);
  }

  // `row` is what prepare_steps wrote.
  __device__ Observation observe(const Datum* row, double*) const {
    return {reinterpret_cast<const Advance*>(row)};
  }

  __device__ Real advance(State& state, Observation observation, const ParticleDraws& draws) const {
    return (*observation.advance)(state.values, draws);
  }

  __device__ void simulate(State& state, double* observed, const double* data,
                           const ParticleDraws& draws) const {
    typename Functions::Simulate function;
    function.prepare(parameters, data, draws.step);
    function(state.values, observed, draws);
  }
};

// The Density of paths.cu.
template <typename Functions>
struct TracedDensity : Functions::Density {
  using Real = typename Functions::Real;
  using Parameter = double;
  static constexpr int kParameters = Functions::kParameters, kColumns = Functions::kColumns;
};
