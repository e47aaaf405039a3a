// How a team of threads shares one row of D numbers: in quads, as one Philox call gives four draws.

#pragma once

#include "common/block.cuh"
#include "common/philox.cuh"

template <typename Real>
using Quad = Vector<Real, 4>;

// The size of a block whose teams have `Threads` threads.
template <int Threads>
constexpr int kBlockSize = Threads > kWarpSize ? Threads : 128;

// Where D is a multiple of 4 (Packed), quad q holds dimensions 4q to 4q + 3 and moves as one
// vector. Otherwise it holds q, q + n_quads, ..., so that scalar accesses still coalesce.
template <typename Real, int Threads, bool Packed>
struct RowTeam {
  // A position in a row. Only a whole block is given rows that 32 bits might not span.
  using Offset = Choose<(Threads > kWarpSize), Index, int>;
  Offset n_dims, n_quads;
  Index row;
  Offset rank;
  bool live;  // Teams past the last row repeat it and write nothing: collectives need every lane.

  __device__ RowTeam(Index n_rows, Index n_dims)
      : n_dims(n_dims), n_quads((n_dims + 3) >> 2), rank(threadIdx.x % Threads) {
    row = Index(blockIdx.x) * (kBlockSize<Threads> / Threads) + threadIdx.x / Threads;
    live = row < n_rows;
    row = min(row, n_rows - 1);
  }

  __device__ bool holds(Offset quad, int i) const {
    // A team of four has three quads or more. At most three entries are lacking: all last ones.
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
    if (!live) return;
    if constexpr (Packed) return store_vector(values + 4 * quad, result);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (holds(quad, i)) values[quad + i * n_quads] = result[i];
    }
  }

  __device__ Real sum(double own) const { return team_reduce<Threads>(Real(own), Sum()); }
  __device__ bool writes_total() const { return live && rank == 0; }
};

template <typename Real>
__device__ Quad<Real> draw_noise(const Draws& draws, Index quad) {
  return normals<Real>(draws.words(unsigned(quad), unsigned(quad >> 32), kSiteNormal));
}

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
  return isnan(z) ? 0 * mean + 0 * log_var : deviance(standardise(z - mean, log_var), log_var);
}
