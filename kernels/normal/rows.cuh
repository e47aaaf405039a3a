// How a thread group shares one row of D numbers: in quads, as one Philox call gives
// four draws.

#pragma once

#include "common/block.cuh"
#include "normal/items.cuh"

// The size of a block whose thread groups have `Threads` threads.
template <int Threads>
constexpr int kBlockSize = Threads > kWarpSize ? Threads : 128;

template <int Threads>
struct ThreadGroup {
  Index index;
  int rank;
  bool live;  // Thread groups past the last one repeat it and write nothing: collectives need every
              // lane.

  template <bool Many>
  __device__ ThreadGroup(const Items<Many>& items) : rank(threadIdx.x % Threads) {
    index = items.block() * (kBlockSize<Threads> / Threads) + threadIdx.x / Threads;
    live = index < items.n_thread_groups();
    index = min(index, items.n_thread_groups() - 1);
  }

  // The thread group's item in a turn. Likewise, it repeats its first if there is none left.
  template <bool Many>
  __device__ Index take_turn(const Items<Many>& items, int turn) {
    const Index item = items.item(index, turn);
    if (!Many || item < items.count()) return item;
    live = false;
    return index;
  }

  __device__ bool writes_total() const { return live && rank == 0; }
};

// Where D is a multiple of 4 (Packed), quad q holds dimensions 4q to 4q + 3 and moves as one
// vector. Otherwise it holds q, q + n_quads, ..., so that scalar accesses still coalesce.
template <typename Real, int Threads, bool Packed>
struct RowThreadGroup : ThreadGroup<Threads> {
  // A position in a row. Only a whole block is given rows that 32 bits might not span.
  using Offset = Choose<(Threads > kWarpSize), Index, int>;
  Offset n_dims, n_quads;

  template <bool Many>
  __device__ RowThreadGroup(const Items<Many>& items, Index n_dims)
      : ThreadGroup<Threads>(items), n_dims(n_dims), n_quads((n_dims + 3) >> 2) {}

  __device__ Offset first_quad() const { return this->rank; }

  __device__ bool holds(Offset quad, int i) const {
    // A thread group of four has three quads or more. At most three entries are lacking: all last
    // ones.
    return Packed || i == 0 || (Threads >= 4 && i < 3) || quad + i * n_quads < n_dims;
  }

  // An entry that the quad does not hold repeats the row's last.
  __device__ Quad<Real> load(const Real* values, Offset quad) const {
    if constexpr (Packed) return load_vector<4>(values + 4 * quad);
    Quad<Real> result;
#pragma unroll
    for (int i = 0; i < 4; ++i) result[i] = values[min(quad + i * n_quads, n_dims - 1)];
    return result;
  }

  __device__ void store(Real* values, Offset quad, const Quad<Real>& result) const {
    if (!this->live) return;
    if constexpr (Packed) return store_vector(values + 4 * quad, result);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (holds(quad, i)) values[quad + i * n_quads] = result[i];
    }
  }

  // Stores a gradient, or adds it to what this thread stored before. An overflow becomes NaN, and
  // raises the flag.
  __device__ void deposit(Real* values, Offset quad, Quad<Real> gradient, int* flag,
                          bool adds = false) const {
    if (!this->live) return;
    const Quad<Real> before = adds ? load(values, quad) : Quad<Real>{};
    Real suspect = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (adds) gradient[i] += before[i];
      gradient[i] += taint(gradient[i]);
      if (holds(quad, i)) suspect += gradient[i];
    }
    store(values, quad, gradient);
    if (isnan(suspect)) raise_flag(flag);
  }

  __device__ Real sum(double own) const { return group_reduce<Threads>(Real(own), Sum()); }
};

template <typename Real>
__device__ Real deviation(Real log_var) {
  return fast_exp(Real(0.5) * log_var);
}

// difference / deviation, in two factors so that a tiny variance does not make 0 * inf.
template <typename Real>
__device__ Real standardise(Real difference, Real log_var) {
  const Real factor = min(fast_exp(Real(-0.25) * log_var), Limits<Real>::kHuge);
  return difference * factor * factor;
}

// -2 log density in one dimension.
template <typename Real>
__device__ Real deviance(Real standardised, Real log_var) {
  return square(standardised) + (log_var + Real(kLog2Pi));
}

// The same at an observed z, which adds nothing if it is missing. A bad parameter still shows.
template <typename Real>
__device__ Real observed_deviance(Real z, Real mean, Real log_var) {
  return isnan(z) ? taint(mean) + taint(log_var)
                  : deviance(standardise(z - mean, log_var), log_var);
}

// `weight` times the slopes of a log density in one dimension, at a point that is held still.
template <typename Real>
struct Slopes {
  Real mean, log_var;

  // Without weight there is no slope, however far away the point is.
  __device__ Slopes(Real weight, Real difference, Real at_log_var) {
    const Real standardised = weight == 0 ? 0 : standardise(difference, at_log_var);
    mean = standardise(weight * standardised, at_log_var);
    log_var = Real(0.5) * (weight * standardised * standardised - weight);
  }
};

// The gradients for the parameters that made a draw, in one dimension. `grad_z` leaves out what
// comes through their own density, whose weight is `weight`: its large terms cancel on paper.
template <typename Real>
struct PathSlopes {
  Real mean, log_var;

  __device__ PathSlopes(Real grad_z, Real weight, Real noise, Real at_log_var, bool path_only) {
    mean = path_only ? grad_z - standardise(weight * noise, at_log_var) : grad_z;
    log_var = Real(0.5) * (grad_z * (deviation(at_log_var) * noise) -
                           (path_only ? weight * square(noise) : weight));
  }
};
