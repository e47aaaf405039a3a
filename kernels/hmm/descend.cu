// From a run's entry and its log backward message, those of each of its matrices. For a run that
// spans a sequence, the message is zero, and the total and the end are written too. A matrix's exit
// is the smoothed probabilities of the step after it.
//
// Launch: a warp a run. Reference: hmm._reference.descend.

#include "hmm/log_products.cuh"

template <int Rule>
__device__ double warp_total(double value) {
  const double top = warp_reduce(value, Max());
  if (__any_sync(kAllLanes, isnan(value))) return not_a_number<double>();
  return Rule == kBest ? top : top + log(warp_reduce(exp(value - level_of(top)), Sum()));
}

// Any pointer but the first two may be null.
template <int Rule, int States>
__global__ void __launch_bounds__(kWarpSize)
    descend(const Run* __restrict__ runs, const double* __restrict__ matrices,
            const double* __restrict__ scales, const double* __restrict__ run_entries,
            const double* __restrict__ run_messages, double* __restrict__ totals,
            double* __restrict__ ends, double* __restrict__ entries, double* __restrict__ messages,
            double* exits) {
  __shared__ double vector[kWarpSize];
  const Run run = runs[blockIdx.x];
  const bool owner = threadIdx.x < States;
  const int j = owner ? threadIdx.x : 0;
  // The product with a column, or with a row, less its largest entry.
  const auto advance = [&](double& value, const double* line, int stride) {
    vector[threadIdx.x] = value;
    __syncwarp();
    value = combine<Rule, States>([&](int k) { return vector[k] + line[k * stride]; });
    __syncwarp();
    const double level = level_of(warp_reduce(value, Max()));
    value = owner ? value - level : -infinity<double>();
    return level;
  };

  if (run_entries) {
    double value = owner ? run_entries[run.entry * States + j] : -infinity<double>(), total = 0;
    for (Index m = run.first; m < run.first + run.count; ++m) {
      if (entries) {
        const double entry = value - level_of(warp_total<Rule>(value));
        if (owner) entries[m * States + j] = entry;
      }
      total +=
          advance(value, matrices + m * States * States + j, States) + (scales ? scales[m] : 0);
      if (exits && owner) exits[m * States + j] = value;
    }
    const double rest = warp_total<Rule>(value);
    if (totals && threadIdx.x == 0) totals[run.slot] = total + rest;
    if (ends && owner) ends[run.slot * States + j] = value - level_of(rest);
  }
  if (!messages) return;
  double value = run_messages ? run_messages[Index(blockIdx.x) * States + j] : 0;
  for (Index m = run.first + run.count - 1; m >= run.first; --m) {
    if (owner) messages[m * States + j] = value;
    if (exits) {
      const double both = owner ? value + exits[m * States + j] : -infinity<double>();
      const double total = warp_total<kSum>(both);
      if (owner) exits[m * States + j] = exp(both - total);
    }
    if (m > run.first) advance(value, matrices + (m * States + j) * States, 1);
  }
}
