// The recursions in float64 logs, which nothing underflows: for any number of states, and for the
// tasks that a fast kernel gave up on. Only the differences of logs are exponentiated in `Real`.
//
// A thread group shares the states. Transitions are listed by state, so a sparse model
// costs little.

#pragma once

#include "common/block.cuh"
#include "common/workspace.cuh"
#include "hmm/emissions.cuh"

constexpr int kThreads = 128;
constexpr int kHeldStates = 4;
constexpr int kStepsPerLevel = 64;  // between normalisations, unless each is kept; a power of two

// Each state's neighbours, `count` to a state. Without lists, all states are.
struct Neighbours {
  const int* lists;  // (count, S)
  int count, n_states;

  __device__ Neighbours(const int* all, Index count, Index n_states, Index model)
      : lists(all ? all + model * count * n_states : nullptr), count(count), n_states(n_states) {}
  __device__ int operator()(int place, int state) const {
    return lists ? lists[place * n_states + state] : place;
  }
};

// If `Held` is not zero, a thread has up to kHeldStates states with that many sources each, and
// keeps their transitions in registers.
template <typename Real, int ThreadGroup, int Held, int PathRule>
struct LogChain {
  static constexpr int kInStep =
      ThreadGroup <= kWarpSize ? kWarpSize : ThreadGroup;  // threads that loop as one
  const int n_states, rank = threadIdx.x % ThreadGroup;
  const Neighbours sources;
  const double* matrix;
  double *joint, *next;  // (S,) each, the thread group's
  int held_sources[kHeldStates][Held + 1];
  double held_logs[kHeldStates][Held + 1];

  // Where the thread group's vectors are in the block's. The padding keeps thread groups in
  // different banks.
  __device__ static Index offset(Index n_values) {
    return threadIdx.x / ThreadGroup * (n_values + ThreadGroup);
  }

  __device__ LogChain(const Neighbours& sources, const double* matrix, double* vectors)
      : n_states(sources.n_states),
        sources(sources),
        matrix(matrix),
        joint(vectors),
        next(vectors + n_states) {
#pragma unroll
    for (int own = 0; own < kHeldStates; ++own) {
#pragma unroll
      for (int w = 0; w < Held; ++w) {
        held_sources[own][w] = sources(w, held_state(own));
        held_logs[own][w] = matrix[held_sources[own][w] * n_states + held_state(own)];
      }
    }
  }

  __device__ int held_state(int own) const { return min(rank + own * ThreadGroup, n_states - 1); }

  template <typename Visit>
  __device__ void for_own_states(bool active, Visit visit) const {
#pragma unroll 1
    for (int j = rank; active && j < n_states; j += ThreadGroup) visit(j);
  }

  template <int Unroll, typename Term>
  __device__ static double combine(int count, Term term) {
    double top = -Limits<double>::kHuge;
#pragma unroll(Unroll)
    for (int w = 0; w < count; ++w) top = term(w) > top ? term(w) : top;
    if (PathRule == kBest) return top > -Limits<double>::kHuge ? top : -infinity<double>();
    Real sum = 0;
#pragma unroll(Unroll)
    for (int w = 0; w < count; ++w) sum += fast_exp(Real(term(w) - top));
    return top + double(fast_log2(sum)) * kLn2;
  }

  // With two terms, the larger one's exponential is known. Between two -inf, `min` drops the NaN.
  template <typename Term>
  __device__ static double combine_held(Term term) {
    if constexpr (Held == 2 && PathRule == kSum) {
      const double first = term(0), second = term(1);
      const Real gap = Real(first - second), other = fast_exp(min(-fabs(gap), Real(0)));
      return (gap > 0 ? first : second) + double(fast_log2(1 + other)) * kLn2;
    } else {
      return combine<4>(Held, term);
    }
  }

  // At every step, a dense chain needs many reads in flight. That is slow to compile.
  template <bool AtEveryStep = false>
  __device__ double predict(int j) const {
    if (AtEveryStep && Held == 0 && ThreadGroup >= kWarpSize && !sources.lists) {
      return combine<16>(n_states,
                         [&](int i) { return joint[i] + matrix[Index(i) * n_states + j]; });
    }
    return combine<AtEveryStep ? 4 : 1>(sources.count, [&](int w) {
      const int i = sources(w, j);
      return joint[i] + matrix[Index(i) * n_states + j];
    });
  }

  // next = the prediction, or else the entry, plus `emitted(j)`. Returns whether any is NaN.
  template <typename Emitted>
  __device__ bool step(const double* entry, Emitted emitted) {
    bool bad = false;
    if (Held == 0 || entry) {
      for_own_states(true, [&](int j) {
        bad |= isnan(next[j] = (entry ? entry[j] : predict<true>(j)) + emitted(j));
      });
      return bad;
    }
    double values[kHeldStates];
#pragma unroll
    for (int own = 0; own < kHeldStates; ++own) {
      values[own] = emitted(held_state(own)) + combine_held([&](int w) {
                      return joint[held_sources[own][w]] + held_logs[own][w];
                    });
    }
#pragma unroll
    for (int own = 0; own < kHeldStates; ++own) {
      if (rank + own * ThreadGroup < n_states) next[rank + own * ThreadGroup] = values[own];
      bad |= isnan(values[own]);
    }
    return bad;
  }

  __device__ void swap_vectors() {
    double* const used = joint;
    joint = next, next = used;
  }

  // Takes the log of the sum, or the best, out of `next`, and returns it.
  __device__ double normalise(bool active) {
    double top = -infinity<double>();
    for_own_states(active, [&](int j) { top = max(top, next[j]); });
    top = group_reduce<ThreadGroup>(top, Max());
    if constexpr (PathRule == kSum) {
      Real sum = 0;
      for_own_states(active, [&](int j) { sum += fast_exp(Real(next[j] - level_of(top))); });
      top += log(group_reduce<ThreadGroup>(sum, Sum()));
    }
    for_own_states(active, [&](int j) { next[j] -= level_of(top); });
    return active ? top : 0;
  }

  // Returns the total, or NaN after a bad row. `keep(t, j, log filtered, possible)` sees each step.
  // All the threads that loop together call this.
  template <bool Keeps, typename Emission, typename Keeper>
  __device__ double forward(const Recursion& task, Index n_steps, const Emission& emission,
                            const Sizes& sizes, const double* log_transitions, Keeper keep) {
    const Index longest = group_reduce<kInStep>(n_steps, Max());
    const Index shortest = group_reduce<kInStep>(n_steps, Min());
    double total = 0;
    bool bad = false;
    typename Emission::Stored ahead = {};
    if (n_steps > 0) ahead = emission.fetch(task.first_row);
    const auto take_step = [&](Index t, const double* entry, bool leads_on) {
      const Index row = task.first_row + t;
      const Reading reading = emission.read(ahead, row);
      ahead = emission.fetch(row + leads_on);
      bad |= reading.bad |
             step(entry, [&](int j) { return emission.log_density(reading.code, row, j); });
      total += reading.shift;
    };
#pragma unroll 1
    for (Index t = 0; t < longest; ++t) {
      if constexpr (Held > 0 && !Keeps && Emission::kCheap) {
        // Until some task ends or is due to be normalised, the steps need no conditions.
        const Index stop = t ? min(shortest - 1, t | (kStepsPerLevel - 1)) : 0;
#pragma unroll 1
        for (; t < stop; ++t)
          take_step(t, nullptr, true), swap_vectors(), group_sync<ThreadGroup>();
      }
      const bool active = t < n_steps;
      if (active) {
        take_step(t, t ? nullptr : task.log_entry, t + 1 < n_steps);
        if constexpr (Held == 0) {
          matrix = log_transitions + sizes.matrix(task.model, task.step + t) * n_states * n_states;
        }
      }
      // Whether a step is normalised does not depend on the tasks beside it, nor then do the bits.
      const bool due =
          active && (Keeps || t % kStepsPerLevel == kStepsPerLevel - 1 || t == n_steps - 1);
      if (ThreadGroup > kWarpSize ? due : __any_sync(kAllLanes, due)) total += normalise(due);
      if constexpr (Keeps) {
        const bool possible = total > -infinity<double>();
        for_own_states(active, [&](int j) { keep(t, j, next[j], possible); });
      }
      if (active) swap_vectors();
      group_sync<ThreadGroup>();
    }
    return group_reduce<ThreadGroup>(int(bad), Max()) ? not_a_number<double>() : total;
  }
};
