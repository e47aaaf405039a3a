// Turns filtered probabilities f into smoothed ones g, for few states, and counts transitions:
//   r = g[t + 1] / (f[t] A),  g[t] = f[t] * (A r),  counts += A * outer(f[t], r).
// The forward pass's guard covers these; tasks that it gave up on are skipped.
//
// Launch: `Lanes` threads a bundle, or without bundles a task. Reference: hmm._reference.smooth.

#include "hmm/in_registers.cuh"

constexpr int kAhead = 4;          // rows in flight
constexpr int kMostSummed = 1024;  // steps before the counts move to float64

template <typename Real, int States, int Lanes, bool Counting>
struct Smoother : Columns<Real, States, Lanes> {
  using Base = Columns<Real, States, Lanes>;
  using Base::entries, Base::kOwn, Base::kWidth;
  using Own = typename Base::Own;
  Own smoothed;
  Real counts[Counting ? kWidth : 1][kOwn] = {};

  __device__ void step(const Own& filtered, bool active) {
    Real sources[kWidth];
    Own ratios = {}, back = {};
#pragma unroll
    for (int at = 0; at < kWidth; ++at) {
      sources[at] = Base::gather(filtered, at);
#pragma unroll
      for (int j = 0; j < kOwn; ++j) ratios[j] += sources[at] * entries[at][j];
    }
#pragma unroll
    for (int j = 0; j < kOwn; ++j) ratios[j] = active ? fast_divide(smoothed[j], ratios[j]) : 0;
#pragma unroll
    for (int at = 0; at < kWidth; ++at) {
      Real part = 0;
#pragma unroll
      for (int j = 0; j < kOwn; ++j) {
        part += entries[at][j] * ratios[j];
        if constexpr (Counting) counts[at][j] += sources[at] * ratios[j];
      }
      back[at % kOwn] += at < kOwn ? part : __shfl_xor_sync(kAllLanes, part, at / kOwn);
    }
#pragma unroll
    for (int j = 0; j < kOwn; ++j) smoothed[j] = filtered[j] * back[j];
  }

  __device__ void flush(double* transitions) {
#pragma unroll
    for (int at = 0; at < kWidth; ++at) {
#pragma unroll
      for (int j = 0; j < kOwn; ++j) {
        if (Base::exists(max(Base::source(at), Base::state(j)))) {
          transitions[Base::source(at) * States + Base::state(j)] += counts[at][j] * entries[at][j];
        }
        counts[at][j] = 0;
      }
    }
  }
};

template <typename Real, int States, int Lanes, bool Counting, bool Varying>
__global__ void __launch_bounds__(64)
    backward_in_registers(const Task* __restrict__ tasks, const Run* __restrict__ bundles,
                          Index n_bundles, Sizes sizes,
                          const double* __restrict__ totals,  // (slots,)
                          const double* __restrict__ exits,   // (slots, S), the next smoothed row
                          Real* table,                        // (rows, S)
                          double* counts, Index width, const Real* __restrict__ transitions) {
  using Chain = Smoother<Real, States, Lanes, Counting>;
  const Index index = global_thread_index() / Lanes, own = min(index, n_bundles - 1);
  const Run bundle = bundles ? bundles[own] : Run{own, 1};
  const Index n_tasks = index < n_bundles ? bundle.count : 0, model = tasks[bundle.first].model;
  Chain chain;
  chain.load(transitions + sizes.matrix(model, 0) * (States * States));

  Index done = 0, t = -1, first_step = 0;
  Real* rows = table;
  typename Chain::Own ahead[kAhead] = {};
  const auto fetch = [&](Index step) {
    return step >= 0 ? Chain::read(rows + step * States) : typename Chain::Own{};
  };
  const auto begin = [&](const Task& task) {
    if (task.n_steps == 0 || isnan(totals[task.slot])) return;
    rows = table + task.table_row * States, first_step = task.step;
    t = task.n_steps - 1 - task.last;
    if (task.last) chain.smoothed = fetch(t + 1);
#pragma unroll
    for (int j = 0; j < Chain::kOwn && !task.last; ++j) {
      const int state = Chain::state(j);
      chain.smoothed[j] = Chain::exists(state) ? Real(exits[task.slot * States + state]) : 0;
    }
#pragma unroll
    for (int s = 0; s < kAhead; ++s) ahead[s] = fetch(t - s);
  };

  while (__any_sync(kAllLanes, t >= 0 || done < n_tasks)) {
#pragma unroll 1
    for (int summed = 0; summed < kMostSummed; summed += kAhead) {
      while (t < 0 && done < n_tasks) begin(tasks[bundle.first + done++]);
      if (!__any_sync(kAllLanes, t >= 0)) break;
#pragma unroll
      for (int s = 0; s < kAhead; ++s, --t) {
        const typename Chain::Own filtered = ahead[s];
        ahead[s] = fetch(t - kAhead);
        if constexpr (Varying) {
          const Index matrix = sizes.matrix(model, first_step + max(t, Index(0)));
          chain.load(transitions + matrix * (States * States));
        }
        chain.step(filtered, t >= 0);
        if (s == kAhead - 1) Chain::normalise(chain.smoothed);
        if (t >= 0) Chain::write(rows + t * States, chain.smoothed);
      }
    }
    if constexpr (Counting) {
      if (n_tasks) chain.flush(Counts(counts, index, width, States, 0).transitions());
    }
  }
}
