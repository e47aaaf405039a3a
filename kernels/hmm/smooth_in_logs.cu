// Smoothing and transition counts in logs, for the tasks whose total is NaN, or for all. With f the
// filtered probabilities, p = f A and g the smoothed ones, state i then j has the probability
// g[t + 1, j] f[t, i] A[i, j] / p[j]; that last fraction is at most 1. See in_logs.cuh.
//
// Launch: thread groups take turns at the bundles, or without bundles at the tasks. Reference:
// hmm._reference.smooth.

#include "hmm/in_logs.cuh"

// `history` holds the task's log filtered probabilities, and `smoothed` is two vectors of the
// thread group's.
template <typename Real, int ThreadGroup, typename Chain>
__device__ void go_back(Chain& chain, const Task& task, Index n_steps, const Sizes& sizes,
                        const double* log_transitions, const Neighbours& targets,
                        const double* history, const double* exits, bool possible, double* smoothed,
                        Real* table, double* counts, bool by_step) {
  const Index n = sizes.n_states, longest = group_reduce<Chain::kInStep>(n_steps, Max());
  double *later = smoothed, *now = smoothed + n, *predicted = chain.next;
  chain.for_own_states(n_steps > 0 && !task.last,
                       [&](int j) { later[j] = exits[task.slot * n + j]; });
#pragma unroll 1
  for (Index t = n_steps - 1; t >= n_steps - longest; --t) {
    const bool active = t >= 0, leads_on = active && !(task.last && t == n_steps - 1);
    chain.matrix = log_transitions + sizes.matrix(task.model, task.step + max(t, Index(0))) * n * n;
    chain.for_own_states(active, [&](int j) { chain.joint[j] = history[t * n + j]; });
    group_sync<ThreadGroup>();
    chain.for_own_states(leads_on,
                         [&](int j) { predicted[j] = level_of(chain.template predict<true>(j)); });
    group_sync<ThreadGroup>();
    double total = 0;
    chain.for_own_states(active, [&](int i) {
      double sum = leads_on ? 0 : exp(chain.joint[i]);
      for (int w = 0; leads_on && w < targets.count; ++w) {
        const int j = targets(w, i);
        const double fraction = chain.joint[i] + chain.matrix[i * n + j] - predicted[j];
        const double both = later[j] * fast_exp(Real(fraction));
        if (counts) counts[((by_step ? task.step + t : 0) * n + i) * n + j] += both;
        sum += both;
      }
      total += now[i] = sum;
    });
    const double scale = possible ? 1 : not_a_number<double>();
    total = group_reduce<ThreadGroup>(total, Sum());
    chain.for_own_states(active, [&](int i) {
      table[(task.table_row + t) * n + i] = Real(now[i] *= scale / total);
    });
    double* const used = later;
    later = now, now = used;
    group_sync<ThreadGroup>();
  }
}

template <typename Real, typename Emission, int ThreadGroup, int Held, bool OnChip>
__global__ void __launch_bounds__(kThreads)
    smooth_in_logs(const Task* __restrict__ tasks, const Run* __restrict__ bundles, Index n_bundles,
                   Sizes sizes, double* totals, const double* __restrict__ exits,
                   Real* __restrict__ table, double* counts, Index width,  // as in the fast kernels
                   Index by_step, unsigned char* __restrict__ redone,      // (slots,) or null
                   const typename Emission::Stored* __restrict__ observations,
                   const double* __restrict__ log_transitions, const double* __restrict__ entries,
                   double* __restrict__ ends,  // (slots, S) or null
                   const double* __restrict__ emissions, const double* __restrict__ shifts,
                   const int* __restrict__ sources, Index n_sources,
                   const int* __restrict__ targets, Index n_targets, Index all,
                   double* histories,  // (thread groups, longest, S)
                   Index n_thread_groups, Index longest, unsigned char* buffer, Index block_bytes,
                   int* flag) {
  using Chain = LogChain<Real, ThreadGroup, Held, kSum>;
  const Index n = sizes.n_states, thread_group = global_thread_index() / ThreadGroup;
  double* vectors = block_workspace<double, OnChip>(buffer, block_bytes) + Chain::offset(4 * n);
  double* history = histories + thread_group * longest * n;

  for (Index first = 0; first < n_bundles; first += n_thread_groups) {
    const Index index = min(first + thread_group, n_bundles - 1);
    const Run bundle = bundles ? bundles[index] : Run{index, 1};
    const Index n_tasks =
        thread_group < n_thread_groups && first + thread_group < n_bundles ? bundle.count : 0;
    const Index most = group_reduce<Chain::kInStep>(n_tasks, Max());
    for (Index done = 0; done < most; ++done) {
      const Recursion task(tasks + bundle.first, bundle.count, done, 0, sizes, entries,
                           log_transitions);
      const bool wanted = done < n_tasks && (all || isnan(totals[task.slot]));
      if (redone && done < n_tasks && threadIdx.x % ThreadGroup == 0) redone[task.slot] = wanted;
      if (!group_reduce<Chain::kInStep>(int(wanted), Max())) continue;
      const Index n_steps = wanted ? task.n_steps : 0;
      Chain chain(Neighbours(sources, n_sources, n, task.model),
                  log_transitions + sizes.matrix(task.model, 0) * n * n, vectors);
      const double total = chain.template forward<true>(
          task, n_steps, Emission(observations, emissions, shifts, sizes, task.model), sizes,
          log_transitions, [&](Index t, int j, double value, bool) { history[t * n + j] = value; });
      if (wanted && chain.rank == 0) totals[task.slot] = total;
      if (wanted && isnan(total)) raise_flag(flag);
      chain.for_own_states(n_steps > 0 && ends,
                           [&](int j) { ends[task.slot * n + j] = chain.predict(j); });
      group_sync<ThreadGroup>();
      go_back<Real, ThreadGroup>(
          chain, task, n_steps, sizes, log_transitions,
          Neighbours(targets, n_targets, n, task.model), history, exits, isfinite(total),
          vectors + 2 * n, table,
          counts ? Counts(counts, index, width, n, 0).transitions() : nullptr, by_step);
    }
  }
}
