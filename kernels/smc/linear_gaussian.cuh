// x' = A x + L noise, observed as C x + N(0, R). Reference: smc._reference.dynamics.Linear.

#pragma once

#include "common/linalg.cuh"
#include "smc/model.cuh"

// Up to this size an observation's loops are unrolled, and its factors are made in shared memory.
constexpr int kSmallObservation = 8;

template <typename Precision, int D, int E>
struct LinearGaussian {
  using Real = Precision;
  using State = Vector<Real, D>;
  using Datum = Real;
  static constexpr int kStateSize = D, kRowSize = E;
  static constexpr bool kLight = true;

  // Where each matrix starts among the parameters. Factors and whiteners are lower triangular.
  static constexpr int kTransition = 0;
  static constexpr int kProcessFactor = kTransition + D * D;
  static constexpr int kObserving = kProcessFactor + D * D;
  static constexpr int kWhitener = kObserving + E * D;
  static constexpr int kInitialFactor = kWhitener + E * E;
  static constexpr int kInitialMean = kInitialFactor + D * D;
  static constexpr int kParameters = kInitialMean + D;

  // A state lives in registers if the loops along it are unrolled. Those around them are only for
  // small models, since large ones would take minutes to compile.
  // Loops over triangles keep constant bounds, or they would not unroll fully.
  static constexpr int kUnroll = D <= 64 ? 64 : 4, kUnrollOuter = D <= 12 ? 12 : 1;
  static constexpr int kUnrollObserved = E <= kSmallObservation ? E : 1;

  const Real* parameters;
  const double* exact;  // the observation's log normaliser, then R

  struct Observation {
    const Real* values;
    const Real* whitener;
    Real scale;  // of the squared residual: -1/2, or 0 if nothing was seen
    double log_constant;
  };

  __device__ static LinearGaussian of(const Real* parameters, const double* exact, Index index) {
    return {parameters + index * kParameters, exact + index * (1 + E * E)};
  }

  __device__ void initial(State& state, const ParticleDraws& draws) const {
#pragma unroll kUnroll
    for (int i = 0; i < D; ++i) state[i] = parameters[kInitialMean + i];
    add_noise(state, parameters + kInitialFactor, draws);
  }

  // The whole block calls this. `workspace` has 2 E^2 doubles for each block, unless E is small.
  __device__ Observation observe(const Real* values, double* workspace) const {
    int n_missing = 0;
#pragma unroll kUnrollObserved
    for (int i = 0; i < E; ++i) n_missing += isnan(values[i]);
    Observation observation = {values};
    observation.whitener = parameters + kWhitener;
    observation.scale = n_missing == E ? 0 : Real(-0.5);
    observation.log_constant = n_missing == E ? 0 : exact[0];
    if (n_missing == 0 || n_missing == E) return observation;

    __shared__ double on_chip[E <= kSmallObservation ? 2 * E * E : 1];
    double* matrices = E <= kSmallObservation ? on_chip : workspace + blockIdx.x * Index(2 * E * E);
    observation.log_constant = marginalise(exact + 1, values, matrices);
    observation.whitener = reinterpret_cast<const Real*>(matrices);
    return observation;
  }

  __device__ Real advance(State& state, const Observation& observation,
                          const ParticleDraws& draws) const {
    transition(state, draws);
    Real residuals[E], distance = 0;
#pragma unroll kUnrollObserved
    for (int i = 0; i < E; ++i) {
      const Real value = isnan(observation.values[i]) ? 0 : observation.values[i];
      residuals[i] = value - dot(parameters + kObserving + i * D, state);
      Real whitened = 0;
#pragma unroll kUnrollObserved
      for (int j = 0; j < E; ++j) {
        if (j > i) break;
        whitened += observation.whitener[i * E + j] * residuals[j];
      }
      distance += (observation.scale * whitened) * whitened;
    }
    return distance;
  }

  // The noise is what the whitener would turn into standard normals.
  __device__ void simulate(State& state, double* observed, const double*,
                           const ParticleDraws& draws) const {
    transition(state, draws);
#pragma unroll 1
    for (int i = 0; i < E; ++i) {
      double noise = normals<Real>(draws.words(ceil_div(D, 4) + i / 4))[i % 4];
      const Real* row = parameters + kWhitener + i * E;
      for (int j = 0; j < i; ++j) noise -= row[j] * observed[j];
      observed[i] = noise / row[i];
    }
#pragma unroll 1
    for (int i = 0; i < E; ++i) observed[i] += dot(parameters + kObserving + i * D, state);
  }

 private:
  __device__ void transition(State& state, const ParticleDraws& draws) const {
    Real moved[D];
#pragma unroll kUnrollOuter
    for (int i = 0; i < D; ++i) moved[i] = dot(parameters + kTransition + i * D, state);
#pragma unroll kUnroll
    for (int i = 0; i < D; ++i) state[i] = moved[i];
    add_noise(state, parameters + kProcessFactor, draws);
  }

  __device__ static Real dot(const Real* row, const State& state) {
    Real total = row[0] * state[0];
#pragma unroll kUnroll
    for (int j = 1; j < D; ++j) total += row[j] * state[j];
    return total;
  }

  __device__ static void add_noise(State& state, const Real* factor, const ParticleDraws& draws) {
#pragma unroll kUnrollOuter
    for (int first = 0; first < D; first += 4) {
      const Vector<Real, 4> noise = normals<Real>(draws.words(first / 4));
#pragma unroll kUnroll
      for (int i = 0; i < D; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (first + j <= i) state[i] += factor[i * D + first + j] * noise[j];
        }
      }
    }
  }

  // Leaves the whitener of the channels that were seen, zero elsewhere, at the start of `matrices`,
  // and returns its log normaliser.
  __device__ __noinline__ static double marginalise(const double* covariance, const Real* values,
                                                    double* matrices) {
    double *factor = matrices, *inverse = matrices + E * E;
    __syncthreads();
    for (int at = threadIdx.x; at < E * E; at += blockDim.x) {
      const int i = at / E, j = at % E;
      factor[at] = isnan(values[i]) || isnan(values[j]) ? i == j : covariance[at];
    }
    block_cholesky(factor, E);
    block_invert_lower(factor, inverse, E);
    for (int at = threadIdx.x; at < E * E; at += blockDim.x) {
      reinterpret_cast<Real*>(matrices)[at] = isnan(values[at / E]) ? 0 : Real(inverse[at]);
    }
    __syncthreads();
    double log_normaliser = 0;
#pragma unroll 1
    for (int i = 0; i < E; ++i) {
      if (!isnan(values[i])) log_normaliser += log(inverse[i * E + i]) - 0.5 * kLog2Pi;
    }
    return log_normaliser;
  }
};

// The Density of paths.cu. Its parameters are A, then the whitener of the process noise.
template <typename Precision, int D>
struct LinearDensity {
  using Real = Precision;
  using Parameter = Real;
  static constexpr int kParameters = 2 * D * D, kColumns = 0, kUnroll = D <= 8 ? D : 1;

  const Real* matrices;

  __device__ void prepare(const Real* parameters, const double*, double) { matrices = parameters; }

  __device__ Real operator()(const Real* next, const Real* state) const {
    Real noise[D], distance = 0;
#pragma unroll kUnroll
    for (int i = 0; i < D; ++i) {
      noise[i] = next[i];
#pragma unroll kUnroll
      for (int j = 0; j < D; ++j) noise[i] -= matrices[i * D + j] * state[j];
      Real whitened = 0;
#pragma unroll kUnroll
      for (int j = 0; j < D; ++j) {
        if (j > i) break;
        whitened += matrices[(D + i) * D + j] * noise[j];
      }
      distance += square(whitened);
    }
    return Real(-0.5) * distance;
  }
};
