// How a thread that walks along its own segment reads and writes a table.
//
// The segments of a warp's lanes lie far apart. So the warp moves a few steps of each between the
// table and shared memory, several lanes to a segment, in whole sectors. A window that would not
// fit there is the table itself.

#pragma once

#include "common/copies.cuh"
#include "latent/pass.cuh"

constexpr int kWindowSteps = 8, kMostStagedColumns = 8;

// N columns, from the cells of this lane's first step. The whole warp calls `load` and `store`.
template <int N>
struct Window {
  static constexpr bool kIsStaged = N > 0 && N <= kMostStagedColumns;
  // Two more than the lanes, so that neither way of going through it meets a bank twice.
  static constexpr int kPitch = kWarpSize + 2, kColumn = kWindowSteps * kPitch;
  static constexpr int kSize = kIsStaged ? N * kColumn : 1;
  double* staged;

  template <typename T>
  __device__ Cells<T> at(Cells<T> first, int step) const {
    if constexpr (kIsStaged) return {staged + step * kPitch + lane_index(), kColumn};
    return {first.first + step, first.stride};
  }

  template <typename T>
  __device__ void load(Cells<T> first, int n_steps) const {
    each(first, n_steps, [](double& own, const double& cell) { start_copy<1>(&own, &cell); });
  }

  __device__ void store(Cells<double> first, int n_steps) const {
    each(first, n_steps, [](const double& own, double& cell) { cell = own; });
  }

  template <typename T, typename Copy>
  __device__ void each(Cells<T> first, int n_steps, Copy copy) const {
    if constexpr (kIsStaged) {
      const int step = lane_index() % kWindowSteps;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kWindowSteps; ++i) {
        const int owner = i * (kWarpSize / kWindowSteps) + lane_index() / kWindowSteps;
        const Index own = reinterpret_cast<Index>(first.first);
        T* cells = first.first + (__shfl_sync(kAllLanes, own, owner) - own) / 8 + step;
        if (step >= __shfl_sync(kAllLanes, n_steps, owner)) continue;
#pragma unroll
        for (int c = 0; c < N; ++c) {
          copy(staged[c * kColumn + step * kPitch + owner], cells[c * first.stride]);
        }
      }
      __syncwarp();
    }
  }
};

// The whole warp calls this between its loads and their use.
__device__ inline void finish_loads() {
  finish_copies();
  __syncwarp();
}

// One lane's segment. A lane past the last has one of no steps.
struct Segment {
  Row first;
  Index start, n_rows;   // of its sequence
  int n_steps, longest;  // and in its warp

  // How many of its steps are in the window that begins at that one.
  __device__ int steps_from(int step) const { return min(n_steps - step, kWindowSteps); }
};

#define SEGMENT_OF(number, is_wanted)                                                      \
  [&] {                                                                                    \
    const Part part(spans, n_spans, min(number, n_segments - 1));                          \
    const Span& span = spans[part.span];                                                   \
    const int n_steps = number < n_segments && (is_wanted) ? part.stop - part.start : 0;   \
    return Segment{FIRST_ROW_OF(span).after(part.start), part.start, span.n_rows, n_steps, \
                   warp_reduce(n_steps, Max())};                                           \
  }()
