// The rest of a bundle's expected counts, from the smoothed probabilities: its log-likelihood, its
// first states, and the emissions' sufficient statistics. With `redone`, the backward kernel has
// tallied all but the tasks marked there.
//
// Launch: a thread for each bundle and state. Reference: hmm._reference.count.

#include "common/workspace.cuh"
#include "hmm/emissions.cuh"

constexpr int kFarAhead = 8;  // rows, for which a thread asks before it reads them

template <typename Real, typename Emission, bool OnChip>
__global__ void __launch_bounds__(128)
    tally(const Task* __restrict__ tasks, const Run* __restrict__ bundles, Index n_bundles,
          Sizes sizes, const double* __restrict__ totals, const Real* __restrict__ smoothed,
          double* counts, Index width, Index n_entries, const unsigned char* __restrict__ redone,
          const typename Emission::Stored* __restrict__ observations,
          const double* __restrict__ emissions, const double* __restrict__ shifts, Index row_size) {
  constexpr int kAhead = Emission::kListed ? 16 : Emission::kCheap ? 4 : 1;  // rows in flight
  const Index n = sizes.n_states, index = global_thread_index() / n;
  if (index >= n_bundles) return;
  const int state = global_thread_index() - index * n;
  const Run bundle = bundles[index];
  const Emission emission(observations, emissions, shifts, sizes, tasks[bundle.first].model);
  const Counts out(counts, index, width, n, width - 1 - n * (1 + n_entries));
  const Sums kept = {out.emissions() + state, n};
  const Sums sums = OnChip ? Sums{dynamic_shared<double>() + threadIdx.x, 128} : kept;
  for (Index entry = 0; OnChip && entry < n_entries; ++entry) sums[entry] = 0;

  double total = 0, initial = 0;
  bool tallied = false;
  for (Index i = 0; i < bundle.count; ++i) {
    const Task task = tasks[bundle.first + i];
    const Real* column = smoothed + task.table_row * n + state;
    total += totals[task.slot];
    if (task.first && task.n_steps > 0) initial += *column;
    if (redone && !redone[task.slot]) continue;
    tallied = true;
#pragma unroll 1
    for (Index first = 0; first < task.n_steps; first += kAhead) {
      const int count = min(task.n_steps - first, Index(kAhead));
      const Index row = task.first_row + first;
      if constexpr (!Emission::kListed) {
        const Index coming = min(first + kFarAhead, task.n_steps - 1);
        prefetch(column + coming * n),
            prefetch(observations + (task.first_row + coming) * row_size);
      }
      typename Emission::Stored values[kAhead];
      Real weights[kAhead];
#pragma unroll
      for (int s = 0; s < kAhead; ++s) {
        values[s] = emission.fetch(row + min(s, count - 1));
        weights[s] = column[first * n + min(s, count - 1) * int(n)];
      }
#pragma unroll
      for (int s = 0; s < kAhead; ++s) {
        if (s >= count) break;
        emission.tally(values[s], row + s, state, weights[s], sums);
      }
    }
  }
  if (state == 0) *out.row = total;
  out.initial()[state] = initial;
  for (Index entry = 0; OnChip && tallied && entry < n_entries; ++entry)
    kept[entry] = sums[entry] + (redone ? kept[entry] : 0);
}
