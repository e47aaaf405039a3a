// Each member's best run. Of those that are about as good, it is the first that converged.
//
// Launch: a thread for each member. Reference: infer._reference.search.Runs.best.

#include "infer/runs.cuh"

__global__ void choose_runs(const double* __restrict__ runs,    // (members, n_starts, width)
                            const double* __restrict__ survey,  // (members, Survey)
                            double* __restrict__ best,          // (members, width)
                            Index n_members, Index n_starts, Index width, Index has_prior) {
  const Index member = global_thread_index();
  if (member >= n_members) return;
  runs += member * n_starts * width;
  const double same = Rules::kSame * unit_of(survey + member * Survey::kCount, has_prior);
  const auto score = [&](Index start) {
    const double* run = runs + start * width;
    const double value = run[Run::kValue], stop = run[Run::kStop];
    return stop == Stop::kFailed ? -infinity<double>()
                                 : value + 2 * same * (stop == Stop::kConverged);
  };
  double highest = score(0);
  // CUDA 13.0 unrolls this loop wrongly: it reads the stop where the value is meant.
#pragma unroll 1
  for (Index start = 1; start < n_starts; ++start) highest = max(highest, score(start));
  Index winner = 0;
#pragma unroll 1
  while (winner + 1 < n_starts && score(winner) < highest - same) ++winner;
  for (Index j = 0; j < width; ++j) best[member * width + j] = runs[winner * width + j];
}
