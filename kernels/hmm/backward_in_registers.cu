// Turns filtered probabilities f into smoothed ones g, for few states, and counts transitions:
//   r = g[t + 1] / (f[t] A),  g[t] = f[t] * (A r),  counts += A * outer(f[t], r).
// The forward pass's guard covers these; tasks that it gave up on are skipped.
//
// `Tallying` also counts few symbols in shared memory. Only a task's first row is then written.
//
// Launch: `Lanes` threads a bundle, or without bundles a task. Reference: hmm._reference.smooth.

#include "common/workspace.cuh"
#include "hmm/emissions.cuh"
#include "hmm/in_registers.cuh"

constexpr int kThreads = 64;       // Small blocks pack the many registers best.
constexpr int kAhead = 4;          // rows in flight
constexpr int kMostSummed = 1024;  // steps before the counts move to float64

// The counts start at zero, so the first flush need not read them.
__device__ inline void add(double& count, double more, bool fresh) {
  count = fresh ? more : count + more;
}

// Each lane's weights for each symbol, and for a gap.
template <typename Chain>
struct Histogram {
  using Own = typename Chain::Own;
  Own* bins = dynamic_shared<Own>() + threadIdx.x;
  int n_symbols;

  __device__ void clear() const {
    for (int code = 0; code <= n_symbols; ++code) bins[code * kThreads] = {};
  }

  __device__ void count(int code, const Own& weights) const {
    Own bin = bins[code * kThreads];
#pragma unroll
    for (int j = 0; j < Chain::kOwn; ++j) bin[j] += weights[j];
    bins[code * kThreads] = bin;
  }

  __device__ void flush(double* counts, int n_states, bool fresh) const {
    for (int code = 0; code < n_symbols; ++code) {
      const Own bin = bins[code * kThreads];
#pragma unroll
      for (int j = 0; j < Chain::kOwn; ++j) {
        if (Chain::exists(Chain::state(j)))
          add(counts[code * n_states + Chain::state(j)], bin[j], fresh);
      }
    }
    clear();
  }
};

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
    for (int j = 0; j < kOwn; ++j)
      ratios[j] = active ? smoothed[j] * ordinary_reciprocal(ratios[j]) : 0;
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

  __device__ void flush(double* transitions, bool fresh) {
#pragma unroll
    for (int at = 0; at < kWidth; ++at) {
#pragma unroll
      for (int j = 0; j < kOwn; ++j) {
        if (Base::exists(max(Base::source(at), Base::state(j)))) {
          add(transitions[Base::source(at) * States + Base::state(j)],
              counts[at][j] * entries[at][j], fresh);
        }
        counts[at][j] = 0;
      }
    }
  }
};

template <typename Real, typename Symbol, int States, int Lanes, bool Counting, bool Tallying,
          bool Varying>
__global__ void __launch_bounds__(kThreads)
    backward_in_registers(const Task* __restrict__ tasks, const Run* __restrict__ bundles,
                          Index n_bundles, Sizes sizes,
                          const double* __restrict__ totals,  // (slots,)
                          const double* __restrict__ exits,   // (slots, S), the next smoothed row
                          Real* table,                        // (rows, S)
                          double* counts, Index width, const Real* __restrict__ transitions,
                          const Symbol* __restrict__ all_symbols) {
  using Chain = Smoother<Real, States, Lanes, Counting>;
  using Own = typename Chain::Own;
  const Index index = global_thread_index() / Lanes, own = min(index, n_bundles - 1);
  const Run bundle = bundles ? bundles[own] : Run{own, 1};
  const Task *next = tasks + bundle.first, *end = next + (index < n_bundles ? bundle.count : 0);
  const Index model = next->model;
  Chain chain;
  chain.load(transitions + sizes.matrix(model, 0) * (States * States));
  Histogram<Chain> histogram;
  histogram.n_symbols = sizes.n_columns;
  if (Tallying) histogram.clear();
  const auto tally = [&](Symbol symbol) {
    histogram.count(Symbols<Symbol, Real, States>::code_of(symbol, histogram.n_symbols),
                    chain.smoothed);
  };

  int t = -1;  // A task that has a table is far shorter than 2^31 steps.
  Index first_step = 0;
  Real* rows = table;
  const Symbol* symbols = all_symbols;
  Own ahead[kAhead] = {};
  Symbol symbols_ahead[kAhead] = {};
  const auto fetch = [&](int s, int step) {
    ahead[s] = step >= 0 ? Chain::read(rows + Index(step) * States) : Own{};
    if (Tallying && step >= 0) symbols_ahead[s] = symbols[step];
  };
  const auto begin = [&](const Task& task) {
    if (task.n_steps == 0 || isnan(totals[task.slot])) return;
    rows = table + task.table_row * States, symbols = all_symbols + task.first_row;
    t = task.n_steps - 1 - task.last, first_step = task.step;
    if (task.last) {
      fetch(0, t + 1), chain.smoothed = Chain::trimmed(ahead[0]);
      if (Tallying) tally(symbols_ahead[0]);
    }
#pragma unroll
    for (int j = 0; j < Chain::kOwn && !task.last; ++j) {
      const int state = Chain::state(j);
      chain.smoothed[j] = Chain::exists(state) ? Real(exits[task.slot * States + state]) : 0;
    }
#pragma unroll
    for (int s = 0; s < kAhead; ++s) fetch(s, t - s);
  };

  for (bool fresh = true; __any_sync(kAllLanes, t >= 0 || next < end); fresh = false) {
#pragma unroll 1
    for (int summed = 0; summed < kMostSummed; summed += kAhead) {
      while (t < 0 && next < end) begin(*next++);
      if (!__any_sync(kAllLanes, t >= 0)) break;
#pragma unroll
      for (int s = 0; s < kAhead; ++s) {
        const Own filtered = Chain::trimmed(ahead[s]);
        const Symbol symbol = symbols_ahead[s];
        fetch(s, t - s - kAhead);
        if constexpr (Varying) {
          chain.load(transitions +
                     sizes.matrix(model, first_step + max(t - s, 0)) * (States * States));
        }
        chain.step(filtered, t >= s);
        if (s == kAhead - 1) Chain::normalise(chain.smoothed);
        if (Tallying && t >= s) tally(symbol);
        if (Tallying ? t == s : t >= s) Chain::write(rows + Index(t - s) * States, chain.smoothed);
      }
      t = max(t - kAhead, -1);
    }
    if constexpr (Counting) {
      const Counts out(counts, own, width, States, States * States);
      if (index < n_bundles) chain.flush(out.transitions(), fresh);
      if (Tallying && index < n_bundles) histogram.flush(out.emissions(), States, fresh);
    }
  }
}
