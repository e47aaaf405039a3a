// The log-likelihood of each task's steps, and if `Outputs` whatever else is asked of the filter.
//
// Launch: a thread group for each task, in a grid-stride loop.
// Reference: _statespace._reference.forward.

#include "statespace/filter.cuh"

template <typename Layout, int Threads>
__device__ void store_moments(const Filter<Layout, Threads>& filter, Index place, double* means,
                              double* variances, double* covariances) {
  using Team = typename Filter<Layout, Threads>::Team;
  constexpr int kSize = Layout::kSize, kShown = Layout::kShown;
#pragma unroll
  for (int k = 0; k < Team::kRows; ++k) {
    const int i = Team::row(k);
    if (i >= kShown || !Team::is_active()) continue;
    const double variance = as_variance(filter.variance(k));
    means[place * kShown + i] = Team::pick(filter.mean, k);
    variances[place * kShown + i] = variance;
    if (!covariances) continue;
    double row[kSize];
#pragma unroll
    for (int j = 0; j < kSize; ++j) row[j] = filter.covariance[k][j];
    if (filter.is_wide) filter.wide.add_row(i, row);
    double* out = covariances + (place * kShown + i) * kShown;
#pragma unroll
    for (int j = 0; j < kShown; ++j) out[j] = j == i ? variance : as_covariance(row[j]);
  }
}

// The likelihood of a small state fits in 128 registers, which lets more warps hide its latency.
template <typename Layout, int Threads, bool OnChip, bool Outputs>
__global__ void __launch_bounds__(128, Layout::kSize <= 4 && !Outputs ? 4 : 1)
    filter_series(const Task* __restrict__ tasks,
                  const double* __restrict__ observations,  // (rows, E)
                  const double* __restrict__ fixed,         // (models, kFixed)
                  const double* __restrict__ varying,       // (places, kVarying)
                  const double* __restrict__ earlier,       // (any, kStateWidth) or null
                  double* __restrict__ totals,              // (tasks, kEnd)
                  double* __restrict__ seams,               // (tasks, 2, kSeamWidth) or null
                  double* __restrict__ means,               // (places, kShown); these may be null
                  double* __restrict__ variances,           // (places, kShown)
                  double* __restrict__ covariances,         // (places, kShown, kShown)
                  double* __restrict__ innovations,         // (places, E)
                  double* __restrict__ expected,            // (places, E)
                  double* __restrict__ spreads,             // (places, E)
                  double* __restrict__ states,              // (series, kStateWidth)
                  Index n_tasks, unsigned char* buffer, Index group_bytes, int* flag) {
  using Kalman = Filter<Layout, Threads>;
  constexpr int kChannels = Layout::kChannels;
  GroupMemory<typename Kalman::Memory, Threads, OnChip> memory;
  const bool is_leader = Kalman::Team::lane() == 0;
  const Index n_groups = Index(gridDim.x) * blockDim.x / Threads;
  for (Index number = global_thread_index() / Threads; number < n_tasks; number += n_groups) {
    const Task task = tasks[number];
    Kalman filter(memory.of(buffer, group_bytes));
    filter.start(fixed + task.model * Layout::kFixed,
                 task.state < 0 ? nullptr : earlier + task.state * Kalman::kStateWidth);
    double* seam = seams ? seams + number * 2 * Kalman::kSeamWidth : nullptr;
    Likelihood<Layout> likelihood;
    bool is_odd = false;
    const auto step = [&](Index t) {
      if (seam && t == task.start) filter.store_seam(seam, false), likelihood = {};
      const Index place = task.first_place + t;
      const bool is_shown = Outputs && t >= task.start;
      filter.template load_entries<true>(varying + place * Layout::kVarying);
      filter.predict(t, task.patience);
#pragma unroll Kalman::kChannelUnroll
      for (int e = 0; e < kChannels; ++e) {
        const double value = observations[(task.first_row + t) * kChannels + e];
        const auto found = filter.observe(e, value);
        is_odd |= isinf(value);
        if (!isnan(value)) likelihood.add(found.error, found.variance, found.precision);
        if (!is_shown || !is_leader) continue;
        const Index at = place * kChannels + e;
        if (expected) expected[at] = found.expected, spreads[at] = as_variance(found.variance);
        if (!innovations) continue;
        innovations[at] = found.variance < Layout::kDiffuseFrom ? found.error / sqrt(found.variance)
                                                                : not_a_number<double>();
      }
      if (is_shown && means) store_moments(filter, place, means, variances, covariances);
    };
    // The second loop is compiled without any of the wide part's code.
    Index t = 0;
    for (; t < task.stop && filter.is_wide; ++t) step(t);
    for (; t < task.stop; ++t) filter.is_wide = false, step(t);
    if (seam) filter.store_seam(seam + Kalman::kSeamWidth, task.stop > 0);
    if (Outputs && states && task.is_last) filter.store(states + task.series * Kalman::kStateWidth);
    if (!is_leader) continue;
    likelihood.store(totals + number * kEnd);
    if (is_odd || isnan(likelihood.squares)) raise_flag(flag);
  }
}
