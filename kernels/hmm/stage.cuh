// Rows on their way to the table. A warp's tasks are far apart there, so each would write a few
// bytes a step. They gather some steps in shared memory, and the whole warp writes each task's run.

#pragma once

#include "common/warp.cuh"
#include "hmm/records.cuh"

// For blocks of 128 threads. The number of steps is a multiple of `Run`.
template <typename Real, int States, int Lanes, int Run>
struct Stage {
  static constexpr int kRowBytes = States * sizeof(Real), kTasks = kWarpSize / Lanes;
  static constexpr int kFitting = 256 * Lanes / kRowBytes / Run * Run;
  static constexpr int kSteps = kFitting < Run ? Run : kFitting;
  static constexpr int kUnit = (kRowBytes % 16 == 0  ? 16
                                : kRowBytes % 8 == 0 ? 8
                                                     : sizeof(Real)) /
                               sizeof(Real);
  static constexpr int kStride = kSteps * States + kUnit;  // which spreads the tasks over the banks
  Real *table, *staged;                                    // the warp's
  Index next, n_steps;  // the task's next entry in the table, and its steps from there
  int count = 0;

  __device__ Stage(Real* table, const Task& task)
      : table(table), next(task.table_row * States), n_steps(task.n_steps) {
    __shared__ __align__(16) Real memory[128 / Lanes * kStride];
    staged = memory + warp_index() * kTasks * kStride;
  }

  // The place for the row that is `ahead` of those counted so far.
  __device__ Real* row(int ahead) const {
    return staged + lane_index() / Lanes * kStride + (count + ahead) * States;
  }

  // The whole warp calls these two.
  __device__ void advance(int steps) {
    if ((count += steps) == kSteps) flush();
  }

  __device__ void flush() {
    const int own_size = int(min(n_steps, Index(count))) * States;
    __syncwarp();
#pragma unroll 2
    for (int task = 0; task < kTasks; ++task) {
      const int size = __shfl_sync(kAllLanes, own_size, task * Lanes);
      Real* target = table + __shfl_sync(kAllLanes, next, task * Lanes);
#pragma unroll
      for (int first = 0; first < kSteps * States; first += kWarpSize * kUnit) {
        const int at = first + lane_index() * kUnit;
        if (at < size) store_vector(target + at, load_vector<kUnit>(staged + task * kStride + at));
      }
    }
    __syncwarp();
    next += count * States, n_steps = max(n_steps - count, Index(0)), count = 0;
  }
};

struct NoStage {
  template <typename Real>
  __device__ NoStage(Real*, const Task&) {}
  __device__ decltype(nullptr) row(int) const { return nullptr; }
  __device__ void advance(int) {}
  __device__ void flush() {}
};
