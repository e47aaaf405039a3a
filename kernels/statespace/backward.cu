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
                  double* records,                          // (threads, 1 + span * E) of Trail
                  double* checkpoints,                      // (threads, n_checkpoints) of Snapshot
                  Index n_tasks, Index span, Index n_checkpoints, unsigned char* buffer,
                  Index group_bytes, int* flag) {
  using Kalman = Filter<Layout, Threads>;
  using Back = Smoother<Layout, Threads, Gradient>;
  using Records = Trail<Layout, Threads, Back::kNeedsStates>;
  using Checkpoint = Snapshot<Layout, Threads>;
  constexpr int kChannels = Layout::kChannels, kSeam = Kalman::kSeamWidth;
  // Steps without a wide part get loops of their own, unless those would take long to compile.
  constexpr bool kHasPlainLoops = Layout::kSize <= 16;
  GroupMemory<typename Back::Memory, Threads, OnChip> memory;
  const Words own_records = Words::of(records, (1 + span * kChannels) * Records::kWidth);
  const Words own_checkpoints = Words::of(checkpoints, n_checkpoints * Checkpoint::kWidth);

  const Index n_groups = Index(gridDim.x) * blockDim.x / Threads;
  for (Index number = global_thread_index() / Threads; number < n_tasks; number += n_groups) {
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
    for (Index pass = 0, n_wide = 0; pass <= 2 * last; ++pass) {
      const Index which = pass <= last ? pass : 2 * last - pass;
      const Index first = which * span, end = min(first + span, task.n_steps);
      if (pass > last && end <= task.start) break;
      const Words checkpoint = own_checkpoints.from(which * Checkpoint::kWidth);
      if (pass < last) Checkpoint::store(checkpoint, filter), n_wide += filter.is_wide;
      if (pass > last) Checkpoint::resume(checkpoint, which < n_wide, filter);

      Records trail{own_records};
      if (pass >= last) trail.begin(filter);
      const auto forward = [&](Index t) {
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
          if (pass >= last) trail.push(found, filter);
        }
        if (counts && seam && t == task.stop - 1) filter.store_seam(seam + kSeam, true);
      };
      Index t = first;
      for (; t < end && (filter.is_wide || !kHasPlainLoops); ++t) forward(t);
      for (; t < end && kHasPlainLoops; ++t) filter.is_wide = false, forward(t);
      if (pass < last) continue;

      trail.turn();
      trail.restore(filter, smoother.filtered_mean, true);
      if (pass == last) smoother.start(later ? later + number * Kalman::kMoments : nullptr);
      const auto backward = [&](Index t, bool may_be_wide) {
        const Index place = task.first_place + t;
        const double* step_entries = varying + place * Layout::kVarying;
        const bool counts = t < task.stop;
        if (!may_be_wide) filter.is_wide = smoother.is_wide = false;
        if (seam && t == task.stop - 1) {
          Kalman::store(smoother.score, smoother.information, seam + 3 * kSeam);
        }
        filter.system.template load<true>(step_entries);
        if constexpr (!Gradient) {
          if (counts) store_smoothed(smoother, place, means, variances);
        }
#pragma unroll Kalman::kChannelUnroll
        for (int e = kChannels - 1; e >= 0; --e) {
          const auto found = trail.pop();
          if (!isnan(found.error)) smoother.undo_update(e, found, counts);
          trail.restore(filter, smoother.filtered_mean, may_be_wide);
        }
        smoother.undo_prediction(t, counts);
        if (Gradient && counts) {
          smoother.slopes.template flush<true>(varying_slopes + place * Layout::kVarying,
                                               step_entries);
        }
      };
      const Index earliest = max(first, task.start);
      if constexpr (kHasPlainLoops && Back::kNeedsStates) {
        while (t > earliest && trail.is_plain_before_step()) backward(--t, false);
      }
      while (t > earliest) backward(--t, Back::kNeedsStates);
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
