// The memory of one Markov chain, and its coordinates.
//
// Its vectors stay in global memory. In a warp, lane l owns entries l, l + 32, ... of each. Chains
// that are single threads are interleaved, so that a warp's accesses coalesce in both cases. Every
// lane holds the same record.

#pragma once

#include "infer/bounds.cuh"
#include "infer/member.cuh"

struct Record {
#include "gpustats.infer._records:CHAIN"
};

struct ChainPhase {
  enum {
#include "gpustats.infer._records:ChainPhase"
  };
};

struct Sampling {
#include "gpustats.infer._records:Sampling"
};

struct Tuning {
#include "gpustats.infer._records:Tuning"
};

// A position's slot is followed by that of the gradient there.
struct Slot {
  enum {
#include "gpustats.infer._records:Slot"
  };
};

template <int N, int Lanes, bool Dense>
struct Chain {
  static constexpr int kColumns = Dense ? N : 1;
  static constexpr int kScatter = Slot::kFactor + kColumns, kSubtrees = kScatter + kColumns;

  Record record;
  double* vectors;
  Index stride;
  const double* bounds;  // (2, N)
  double* point;         // (N,): the parameters at which the density is wanted

  __device__ double& at(int slot, int i) const { return vectors[(Index(slot) * N + i) * stride]; }
  __device__ double& factor(int i, int j) const { return at(Slot::kFactor + (Dense ? j : 0), i); }

  template <typename Visit>
  __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll(Lanes == 1 ? N : 1)
    for (int i = threadIdx.x % Lanes; i < N; i += Lanes) visit(i);
  }

  __device__ static double total(double own) {
    if constexpr (Lanes > 1) own = warp_reduce(own, Sum());
    return own;
  }

  __device__ void copy_position(int to, int from) const {
    each([&](int i) { at(to, i) = at(from, i), at(to + 1, i) = at(from + 1, i); });
  }

  // Entry i of a position, before the bounds' map. It reads the other lanes' entries.
  __device__ double free(int slot, int i) const {
    double offset = 0;
    for (int j = Dense ? 0 : i; j <= i; ++j) offset += factor(i, j) * at(slot, j);
    return at(Slot::kCentre, i) + offset;
  }

  // Sets the point from a position, and keeps the map's slopes there.
  __device__ void locate(int slot) const {
    sync_lanes<Lanes>();
    each([&](int i) {
      const Constrained found = constrain(free(slot, i), bounds[i], bounds[N + i]);
      point[i] = found.value, at(Slot::kSlope, i) = found.slope;
      at(Slot::kForce, i) = found.log_slope_slope;
    });
    sync_lanes<Lanes>();
  }

  __device__ double log_jacobian() const {
    double own = 0;
    each([&](int i) { own += at(Slot::kSlope, i) == 1 ? 0 : log(at(Slot::kSlope, i)); });
    return total(own);
  }

  // From the model's totals at the point: the end's gradient, and its log density or else -inf.
  __device__ double absorb(const double* totals) const {
    each([&](int i) { at(Slot::kForce, i) += totals[1 + i] * at(Slot::kSlope, i); });
    sync_lanes<Lanes>();
    double check = 0;
    each([&](int j) {
      double force = 0;
      for (int i = j; i < (Dense ? N : j + 1); ++i) force += at(Slot::kForce, i) * factor(i, j);
      check += at(Slot::kEnd + 1, j) = force;
    });
    const double value = totals[0] + log_jacobian();
    return isfinite(value + total(check)) ? value : -infinity<double>();
  }

  // Adds the draw to the window's moments, as number n.
  __device__ void observe(double n) const {
    each([&](int i) {
      at(Slot::kSlope, i) = at(Slot::kDraw, i) - at(Slot::kMean, i);
      at(Slot::kMean, i) += at(Slot::kSlope, i) / n;
    });
    sync_lanes<Lanes>();
    each([&](int i) {
      const double weighted = at(Slot::kSlope, i) * (n - 1) / n;
      for (int j = Dense ? 0 : i; j <= i; ++j) scatter(i, j) += weighted * at(Slot::kSlope, j);
    });
    sync_lanes<Lanes>();
  }

  // Moves the centre to the draw, and whitens by the covariance of the window's n draws.
  __device__ __noinline__ static void whiten(Chain chain, double n) {
    chain.each([&](int i) {
      chain.at(Slot::kCentre, i) = chain.free(Slot::kDraw, i);
      const double variance = chain.scatter(i, i) / (n - 1);
      for (int j = 0; Dense && j < i; ++j) chain.scatter(i, j) *= n / (n + N) / (n - 1);
      chain.scatter(i, i) = variance > 0 ? variance : Tuning::kStuck;
      if (!Dense) chain.factor(i, i) *= sqrt(chain.scatter(i, i));
    });
    if constexpr (Dense) chain.multiply_by_root();
    chain.each([&](int i) {
      chain.at(Slot::kEnd, i) = chain.at(Slot::kMean, i) = 0;
      for (int j = Dense ? 0 : i; j <= i; ++j) chain.scatter(i, j) = 0;
    });
  }

 private:
  __device__ double& scatter(int i, int j) const { return at(kScatter + (Dense ? j : 0), i); }

  // factor = factor * the Cholesky factor of the scatter, which that replaces.
  __device__ void multiply_by_root() const {
#pragma unroll 1
    for (int j = 0; j < N; ++j) {
      sync_lanes<Lanes>();
      double pivot = scatter(j, j);
      for (int k = 0; k < j; ++k) pivot -= square(scatter(j, k));
      sync_lanes<Lanes>();
      for (int i = threadIdx.x % Lanes; i < N; i += Lanes) {
        if (i < j) continue;
        double entry = scatter(i, j);
        for (int k = 0; k < j; ++k) entry -= scatter(i, k) * scatter(j, k);
        scatter(i, j) = entry / sqrt(pivot);
      }
    }
    sync_lanes<Lanes>();
#pragma unroll 1
    for (int i = threadIdx.x % Lanes; i < N; i += Lanes) {
      for (int j = 0; j <= i; ++j) {
        double entry = 0;
        for (int k = j; k <= i; ++k) entry += factor(i, k) * scatter(k, j);
        factor(i, j) = entry;
      }
    }
    sync_lanes<Lanes>();
  }
};
