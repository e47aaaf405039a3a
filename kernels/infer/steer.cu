// One step of each of some searches, from the totals at its trial point. Without totals it begins
// them all. A run that goes on joins the queue for its next pass: 0 for scoring, 1 for Newton's.
//
// Launch: a block for each run, with a thread for each free entry. See climber.cuh.

#include "common/workspace.cuh"
#include "infer/block_step.cuh"
#include "infer/climber.cuh"

struct Steering {
#include "gpustats.infer._records:STEERING"
};

template <bool OnChip>
__global__ void __launch_bounds__(512)
    steer(const double* __restrict__ totals,  // (blocks, directions, width), or null
          const Index* __restrict__ numbers,  // (blocks,): the runs that those belong to
          const double* __restrict__ values,  // (members or 1, parameters)
          const Index* __restrict__ entries,  // (2, size): each one's place; if it is a deviation
          const double* __restrict__ survey,  // (members, Survey)
          const double* __restrict__ table,   // (2 + n_starts, size)
          double* runs,                       // (members, n_starts, width)
          Uint64* lengths,                    // (2,), which start at 0
          Index* queues,                      // (2, 2, n_runs): runs, and their owners
          double* trials,                     // (2, n_runs, size)
          Search search, Steering steering, unsigned char* buffer, Index block_bytes) {
  const int size = steering.size;
  Climber<BlockStep> run = {{size, block_workspace<double, OnChip>(buffer, block_bytes)}};
  const Index number = totals ? numbers[blockIdx.x] : blockIdx.x, owner = number / search.n_starts;
  double* row = runs + number * run.width();
  survey += owner * Survey::kCount;
  run.open(number, search, survey, steering.has_prior, table);
  run.out = run.found.counts() ? row : nullptr, run.deviations = entries[size + run.found.first];

  if (totals) {
    const Index width = steering.is_narrow ? 1 + triangle_index(size, size) : size * (1 + 2 * size);
    run.load(row);
    run.found.read(totals + blockIdx.x * width, steering.is_narrow);
    if (run.judge()) steering.is_exact ? run.template step<true>() : run.template step<false>();
  } else {
    const auto value_of = [&](int i) { return values[owner * steering.values_step + entries[i]]; };
    run.begin(survey, steering.has_prior, steering.n_channels, value_of);
  }
  run.store();
  if (run.head[Run::kStop] != Stop::kRunning) return;

  const int queue = run.head[Run::kPhase] == Phase::kNewton;
  const Index place = run.found.sum(threadIdx.x == 0 ? Index(atomicAdd(lengths + queue, 1ull)) : 0);
  if (run.out) trials[(queue * steering.n_runs + place) * size + run.found.first] = run.trial[0];
  if (threadIdx.x > 0) return;
  queues[2 * queue * steering.n_runs + place] = number;
  queues[(2 * queue + 1) * steering.n_runs + place] = owner;
}
