// The smoothed states of each task's steps, or if `Gradient` the derivatives of its log-likelihood.
//
// The filter keeps records of `span` steps at a time. On a longer series it leaves a checkpoint
// before each span, and runs through that span again just before the smoother needs it.
//
// Launch: a thread group for each task, in a grid-stride loop.
// Reference: _statespace._reference.backward.

#include "statespace/smoother.cuh"
#include "statespace/trail.cuh"

template <typename Layout, int Threads>
__device__ void store_smoothed(const Smoother<Layout, Threads, false>& smoother, Index place,
                               double* means, double* variances) {
  using Team = Group<Layout::kSize, Threads>;
  smoother.filter.team.publish(smoother.information);
#pragma unroll
  for (int k = 0; k < Team::kRows; ++k) {
    if (Team::row(k) >= Layout::kShown || !Team::is_active()) continue;
    const Index at = place * Layout::kShown + Team::row(k);
    means[at] = smoother.mean(k);
    if (variances) variances[at] = as_variance(smoother.variance(k));
  }
}

template <typename Layout, int Threads, bool OnChip, bool Gradient>
__global__ void __launch_bounds__(128, 1)
    smooth_series(const Task* __restrict__ tasks,
                  const double* __restrict__ observations,  // (rows, E)
                  const double* __restrict__ fixed,         // (models, kFixed)
                  const double* __restrict__ varying,       // (places, kVarying)
                  const double* __restrict__ earlier,       // (any, kStateWidth) or null
                  const double* __restrict__ later,         // (tasks, kMoments) or null
                  double* __restrict__ totals,              // (tasks, kEnd + kFixed if Gradient)
                  double* __restrict__ seams,               // (tasks, 4, kSeamWidth) or null
                  double* __restrict__ means,               // (places, kShown), unless Gradient
                  double* __restrict__ variances,           // (places, kShown) or null
                  double* __restrict__ varying_slopes,      // (places, kVarying), if Gradient
                  double* records,                          // (1 + span * E, kWidth, threads)
                  double* checkpoints,                      // (groups, most_spans, kStateWidth)
                  Index n_tasks, Index span, Index most_spans, unsigned char* buffer,
                  Index group_bytes, int* flag) {
  using Kalman = Filter<Layout, Threads>;
  using Back = Smoother<Layout, Threads, Gradient>;
  constexpr int kChannels = Layout::kChannels, kSeam = Kalman::kSeamWidth;
  GroupMemory<typename Back::Memory, Threads, OnChip> memory;
  const Index n_threads = Index(gridDim.x) * blockDim.x, group = global_thread_index() / Threads;
  const Trail<Layout, Threads, Back::kNeedsStates> trail{records + global_thread_index(),
                                                         n_threads};

  for (Index number = group; number < n_tasks; number += n_threads / Threads) {
    const Task task = tasks[number];
    const double* entries = fixed + task.model * Layout::kFixed;
    double* results = totals + number * (kEnd + Gradient * Layout::kFixed);
    double* seam = seams ? seams + number * 4 * kSeam : nullptr;
    Kalman filter(memory.of(buffer, group_bytes).filter);
    Back smoother(filter, memory.of(buffer, group_bytes));
    filter.start(entries, task.state < 0 ? nullptr : earlier + task.state * Kalman::kStateWidth);
    Likelihood<Layout> likelihood;
    bool is_odd = false;

    // The spans in turn, and then all but the last again in reverse.
    const Index last = max(task.n_steps - 1, Index(0)) / span;
    for (Index pass = 0; pass <= 2 * last; ++pass) {
      const Index which = pass <= last ? pass : 2 * last - pass;
      const Index first = which * span, end = min(first + span, task.n_steps);
      if (pass > last && end <= task.start) break;
      double* checkpoint = checkpoints + (group * most_spans + which) * Kalman::kStateWidth;
      if (pass < last) filter.store(checkpoint);
      if (pass > last) filter.start(entries, checkpoint);

      Index record = 0;
      if (pass >= last) trail.store(record, filter);
      for (Index t = first; t < end; ++t) {
        const bool counts = pass <= last && t >= task.start && t < task.stop;
        if (counts && seam && t == task.start) filter.store_seam(seam, false);
        filter.template load_entries<true>(varying + (task.first_place + t) * Layout::kVarying);
        filter.predict(t, task.patience);
#pragma unroll Kalman::kChannelUnroll
        for (int e = 0; e < kChannels; ++e) {
          const double value = observations[(task.first_row + t) * kChannels + e];
          const auto found = filter.observe(e, value);
          is_odd |= isinf(value);
          if (counts && !isnan(value)) likelihood.add(found.error, found.variance, found.precision);
          if (pass >= last) trail.store(++record, found), trail.store(record, filter);
        }
        if (counts && seam && t == task.stop - 1) filter.store_seam(seam + kSeam, true);
      }
      if (pass < last) continue;

      trail.load(record, filter, smoother.filtered_mean);
      if (pass == last) smoother.start(later ? later + number * Kalman::kMoments : nullptr);
      for (Index t = end - 1; t >= max(first, task.start); --t) {
        const Index place = task.first_place + t;
        const double* step_entries = varying + place * Layout::kVarying;
        const bool counts = t < task.stop;
        if (seam && t == task.stop - 1) {
          Kalman::store(smoother.score, smoother.information, seam + 3 * kSeam);
        }
        filter.system.template load<true>(step_entries);
        if constexpr (!Gradient) {
          if (counts) store_smoothed(smoother, place, means, variances);
        }
#pragma unroll Kalman::kChannelUnroll
        for (int e = kChannels - 1; e >= 0; --e) {
          const auto found = trail.innovation(record);
          if (!isnan(found.error)) smoother.undo_update(e, found, counts);
          trail.load(--record, filter, smoother.filtered_mean);
        }
        smoother.undo_prediction(t, counts);
        if (Gradient && counts) {
          smoother.slopes.template flush<true>(varying_slopes + place * Layout::kVarying,
                                               step_entries);
        }
      }
    }
    if (seam) Kalman::store(smoother.score, smoother.information, seam + 2 * kSeam);
    if constexpr (Gradient) {
      smoother.slopes.template flush<false>(results + kEnd, entries);
      if (task.is_first && task.state < 0) {
        smoother.store_initial_slopes(results + kEnd + Layout::kInitial);
      }
    }
    if (Kalman::Team::lane() > 0) continue;
    likelihood.store(results);
    if (is_odd || isnan(likelihood.squares)) raise_flag(flag);
  }
}
