// Searches for a maximum, each for up to `budget` passes over its member's rows. A later launch
// goes on with those that are left, packed together so that a slow one holds up no warp of others.
// `Model` has the stages Scoring and Newton, kChannels, kHasPrior and kDeviations.
//
// Launch: a thread for each run, or a warp whose lanes share the rows and all take the same steps.
// See climber.cuh.

#include "infer/climber.cuh"
#include "infer/step.cuh"

template <typename Model, int Lanes>
__global__ void climb(
    Members members,
    const double* __restrict__ survey,  // (members, Survey)
    const double* __restrict__ table,   // (2 + n_starts, N): bounds, then kicks
    double* runs,                       // (members, n_starts, kWidth)
    Search search,
    const Uint64* __restrict__ waiting,  // (n_runs,); null at the first launch
    Uint64* left,  // their number, which starts at 0, and then the runs that go on
    Index n_runs, Index budget) {
  Climber<Step<Model::Newton::kFree>> run;
  const Index task = global_thread_index() / Lanes;
  if (task >= n_runs) return;
  const Index number = waiting ? waiting[task] : task, owner = number / search.n_starts;
  double* row = runs + number * run.width();
  const Member<Model::Newton::kArrays> member(members, owner);
  survey += owner * Survey::kCount;

  run.open(number, search, survey, Model::kHasPrior, table);
  run.out = threadIdx.x % Lanes == 0 ? row : nullptr, run.deviations = Model::kDeviations;
  const auto value_of = [&](int i) { return member.values[Model::Newton::free(i)]; };
  waiting ? run.load(row) : run.begin(survey, Model::kHasPrior, Model::kChannels, value_of);
  sync_lanes<Lanes>();

  // The threads of a warp meet again between the two loops, so each pass is the same code for all.
  const auto goes_on = [&] { return run.head[Run::kStop] == Stop::kRunning && budget-- > 0; };
  auto& totals = run.found.totals;
  while (run.head[Run::kPhase] != Phase::kNewton && goes_on()) {
    member.template sum<typename Model::Scoring, Lanes>(run.trial, 0, 0, member.n_rows, true,
                                                        totals);
    if (run.judge()) run.template step<false>();
  }
  while (goes_on()) {
    member.template sum<typename Model::Newton, Lanes>(run.trial, 0, 0, member.n_rows, true,
                                                       totals);
    if (run.judge()) run.template step<true>();
  }
  run.store();
  if (run.out && run.head[Run::kStop] == Stop::kRunning) left[1 + atomicAdd(left, 1ull)] = number;
}
