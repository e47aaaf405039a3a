// For many states: counts = A * (the sum over steps of outer(filtered, ratios)), from what
// backward_in_tiles.cu leaves.
//
// Launch: 256 threads for each bundle and square of kSide entries. Reference: hmm._reference.count.

#include "hmm/records.cuh"

constexpr int kSide = 64;
constexpr int kMostSummed = 512;  // steps before the sums move to float64

template <typename Real>
__global__ void __launch_bounds__(256)
    count_transitions(const Task* __restrict__ tasks, const Run* __restrict__ bundles,
                      Index n_states, const double* __restrict__ totals,
                      const Real* __restrict__ filtered, const Real* __restrict__ ratios,
                      const double* __restrict__ log_transitions, double* counts, Index width) {
  const int across = ceil_div(n_states, Index(kSide)), square = blockIdx.x % (across * across);
  const Index index = blockIdx.x / (across * across);
  const Run bundle = bundles[index];
  int rows[4], columns[4];
#pragma unroll
  for (int e = 0; e < 4; ++e) {
    rows[e] = square / across * kSide + threadIdx.x / 16 + 16 * e;
    columns[e] = square % across * kSide + threadIdx.x % 16 + 16 * e;
  }

  double sums[16] = {};
  for (const Task* task = tasks + bundle.first; task < tasks + bundle.first + bundle.count;
       ++task) {
    const Index end =
        task->table_row + (isnan(totals[task->slot]) ? 0 : task->n_steps - task->last);
    for (Index first = task->table_row; first < end; first += kMostSummed) {
      Real parts[16] = {};
#pragma unroll 4
      for (Index t = first; t < min(first + kMostSummed, end); ++t) {
#pragma unroll
        for (int at = 0; at < 16; ++at) {
          parts[at] += filtered[t * n_states + min(rows[at / 4], int(n_states) - 1)] *
                       ratios[t * n_states + min(columns[at % 4], int(n_states) - 1)];
        }
      }
#pragma unroll
      for (int at = 0; at < 16; ++at) sums[at] += parts[at];
    }
  }
  const double* matrix = log_transitions + tasks[bundle.first].model * n_states * n_states;
  double* out = Counts(counts, index, width, n_states, 0).transitions();
#pragma unroll
  for (int at = 0; at < 16; ++at) {
    const Index entry = rows[at / 4] * n_states + columns[at % 4];
    if (max(rows[at / 4], columns[at % 4]) < n_states) out[entry] = sums[at] * exp(matrix[entry]);
  }
}
