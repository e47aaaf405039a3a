// From a model's parameters to the entries of its matrices, and from their derivatives back.
//
// _statespace/_cuda/source.py writes the struct `Compiled`:
//
//   kParameters, kCovariates, kFixed, kVarying
//   prepare()                                        fills its tables of constants
//   fixed(parameter, covariate, weight, out)         the entries that are not zero
//   varying(...)                                     the same for one step
//   through_fixed(...), through_varying(...)         add the derivatives of sum(weight * entries)
//
// Reference: _statespace._reference.entries.

#include "common/warp.cuh"
#include "compiler/integrals.cuh"
#include "compiler/special.cuh"
#include "statespace/system.cuh"

// Launch: a thread for each model.
template <typename Compiled>
__global__ void fixed_entries(const double* __restrict__ points,  // (models, kParameters)
                              double* __restrict__ fixed,         // (models, kFixed), zeroed
                              Index n_models) {
  const Index model = global_thread_index();
  if (model >= n_models) return;
  Compiled compiled;
  compiled.prepare();
  compiled.fixed(points + model * Compiled::kParameters, nullptr, nullptr,
                 fixed + model * Compiled::kFixed);
}

// Launch: a warp for each task.
template <typename Compiled>
__global__ void varying_entries(const Task* __restrict__ tasks, const double* __restrict__ points,
                                const double* __restrict__ covariates,  // (rows, kCovariates)
                                double* __restrict__ varying,  // (places, kVarying), zeroed
                                Index n_tasks) {
  const Index number = global_thread_index() / kWarpSize;
  if (number >= n_tasks) return;
  const Task task = tasks[number];
  Compiled compiled;
  compiled.prepare();
  for (Index t = task.start + lane_index(); t < task.stop; t += kWarpSize) {
    compiled.varying(points + task.model * Compiled::kParameters,
                     covariates + (task.first_row + t) * Compiled::kCovariates, nullptr,
                     varying + (task.first_place + t) * Compiled::kVarying);
  }
}

// Launch: a warp for each task if any entries vary, and else a thread.
template <typename Compiled>
__global__ void through_entries(const Task* __restrict__ tasks, const double* __restrict__ points,
                                const double* __restrict__ covariates,
                                const double* __restrict__ totals,  // (tasks, kEnd + kFixed)
                                const double* __restrict__ varying_slopes,  // (places, kVarying)
                                double* __restrict__ results,  // (tasks, kEnd + kParameters)
                                Index n_tasks) {
  constexpr int kLanes = Compiled::kVarying > 0 ? kWarpSize : 1, kWidth = Compiled::kParameters;
  const Index number = global_thread_index() / kLanes;
  if (number >= n_tasks) return;
  const Task task = tasks[number];
  const double* point = points + task.model * kWidth;
  Compiled compiled;
  compiled.prepare();
  double slopes[kWidth + 1] = {};
  if constexpr (kLanes > 1) {
    for (Index t = task.start + lane_index(); t < task.stop; t += kLanes) {
      compiled.through_varying(point, covariates + (task.first_row + t) * Compiled::kCovariates,
                               varying_slopes + (task.first_place + t) * Compiled::kVarying,
                               slopes);
    }
#pragma unroll
    for (int i = 0; i < kWidth; ++i) slopes[i] = warp_reduce(slopes[i], Sum());
    if (lane_index() > 0) return;
  }
  totals += number * (kEnd + Compiled::kFixed), results += number * (kEnd + kWidth);
  compiled.through_fixed(point, nullptr, totals + kEnd, slopes);
  for (int i = 0; i < kEnd; ++i) results[i] = totals[i];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) results[kEnd + i] = slopes[i];
}
