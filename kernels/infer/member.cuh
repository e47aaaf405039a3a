// One member's rows under a compiled stage. infer/_cuda/source.py writes the stage's struct:
//
//   kParameters, kFree, kArrays, kWidth, kIsHasty
//   free(i)                          where free entry i is among the parameters
//   prepare(parameter, direction)    fills the fields that all rows share
//   add_row(data, row, totals, draws)           adds a row's terms to kWidth totals
//   add_row_hastily(data, row, totals, failed)  the same, as infer._cuda.haste describes
//   add_prior(parameter, direction, lane, n_lanes, totals)  adds a lane's share of the prior
//
// Reference: infer._reference.rows.

#pragma once

#include "common/warp.cuh"
#include "compiler/integrals.cuh"
#include "compiler/special.cuh"
#include "distributions/samplers.cuh"
#include "infer/haste.cuh"

struct Source {
#include "gpustats.infer._records:SOURCE"
};

struct Members {
#include "gpustats.infer._records:MEMBERS"

  // The number that counts a member's draws.
  __device__ Index number(Index member) const {
    return numbers ? reinterpret_cast<const Index*>(numbers)[member] : first + member;
  }
};

// Calls `visit(i)` for i below N. Short loops are unrolled, which keeps their arrays in registers.
template <int N, typename Visit>
__device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll(N <= 160 ? N : 1)
  for (int i = 0; i < N; ++i) visit(i);
}

template <int Arrays>
struct Member {
  const double* data[Arrays];
  const double* values;
  Index first_row, n_rows;  // `first_row` is among those of all the members

  __device__ Member(const Members& members, Index member) {
    const Index* span = reinterpret_cast<const Index*>(members.spans);
    first_row = span ? span[2 * member] : member * members.longest;
    n_rows = span ? span[2 * member + 1] : members.longest;
    values = reinterpret_cast<const double*>(members.values) + member * members.values_step;
    for_each<Arrays>([&](int a) {
      const Source source = reinterpret_cast<const Source*>(members.sources)[a];
      const Index offset = span ? first_row * source.width : member * source.step;
      data[a] = reinterpret_cast<const double*>(source.address) + offset;
    });
  }

  // The totals of the rows from `start` to `stop`, and of the prior if `has_prior`, with the free
  // entries at `point` unless that is null. All `Lanes` lanes must call it, and all get them.
  template <typename Stage, int Lanes>
  __device__ __forceinline__ void sum(const double* point, int direction, Index start, Index stop,
                                      bool has_prior, double (&totals)[Stage::kWidth]) const {
    const int lane = threadIdx.x % Lanes;
    double parameter[Stage::kParameters];
    for_each<Stage::kParameters>([&](int k) { parameter[k] = values[k]; });
    if constexpr (Stage::kFree > 0) {
      if (point) for_each<Stage::kFree>([&](int i) { parameter[Stage::free(i)] = point[i]; });
    }
    Stage stage;
    stage.prepare(parameter, direction);
    bool failed = !Stage::kIsHasty;
    if constexpr (Stage::kIsHasty) {
      for_each<Stage::kWidth>([&](int j) { totals[j] = 0; });
      // A lone thread has few warps beside it to hide its waiting, so it takes two rows at once.
#pragma unroll(Lanes == 1 && Stage::kWidth <= 28 ? 2 : 1)
      for (Index row = start + lane; row < stop; row += Lanes) {
        stage.add_row_hastily(data, row, totals, failed);
      }
      double check = 0;
      for_each<Stage::kWidth>([&](int j) { check += totals[j]; });
      failed |= isnan(check);
    }
    if (failed) {
      for_each<Stage::kWidth>([&](int j) { totals[j] = 0; });
#pragma unroll 1
      for (Index row = start + lane; row < stop; row += Lanes) stage.add_row(data, row, totals, {});
    }
    if (has_prior) Stage::add_prior(parameter, direction, lane, Lanes, totals);
    if constexpr (Lanes > 1) {
      for_each<Stage::kWidth>([&](int j) { totals[j] = warp_reduce(totals[j], Sum()); });
    }
  }
};

// Makes what one lane of a thread group wrote visible to the others.
template <int Lanes>
__device__ void sync_lanes() {
  if constexpr (Lanes > 1) __syncwarp();
}
