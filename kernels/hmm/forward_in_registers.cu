// The forward recursion for few states: the sum over paths in probabilities, rescaled by powers of
// two, or the best path in logs. See records.cuh.
//
// Launch: `Lanes` threads for every `Rows` recursions: one, or all of a task's units.
// Reference: hmm._reference.forward.

#include "hmm/emissions.cuh"
#include "hmm/in_registers.cuh"
#include "hmm/stage.cuh"

// Steps between rescalings, and rows that a lane reads at a time.
constexpr int kRun = 4;
// A lane that is alone is through a run sooner than the next arrives, so it asks this far ahead.
constexpr int kFarAhead = 24;

// `Rows` recursions that read the same observations.
template <typename Real, typename Emission, int States, int Lanes, int Rows, int PathRule, int Keep>
struct Chain : Columns<Real, States, Lanes> {
  using Base = Columns<Real, States, Lanes>;
  using Base::entries, Base::exists, Base::kOwn, Base::kWidth, Base::reduce, Base::state;
  using Own = typename Base::Own;
  static constexpr bool kInLogs = PathRule == kBest;

  Own predicted[Rows];
  Choose<kInLogs, double, Index> taken[Rows] = {};  // by rescaling: a log, or an exponent
  double level = 0;                                 // taken out of the emissions' logs
  Real smallest = 1;
  bool doubtful = false;

  __device__ explicit Chain(const double* log_entries) {
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
#pragma unroll
      for (int j = 0; j < kOwn; ++j) {
        const double entry = log_entries[r * States + Base::clamped(state(j))];
        predicted[r][j] = Real(kInLogs ? entry : exp(entry));
        doubtful |= isnan(entry);
      }
    }
  }

  // The densities over their largest, or the logs of that.
  __device__ Own emitted(const Emission& emission, int code, Index row, bool active) {
    if constexpr (Emission::kListed) {
      return load_vector<kOwn>(emission.listed(code) + state(0));
    } else {
      using Entry = typename Emission::Entry;
      Vector<Entry, kOwn> logs;
#pragma unroll
      for (int j = 0; j < kOwn; ++j) {
        const Entry value = emission.log_density(code, row, Base::clamped(state(j)));
        logs[j] = exists(state(j)) ? value : -infinity<Entry>();
      }
      const Entry best = reduce(logs, Max());
      if (active) level += best, doubtful |= Emission::is_far(best);
      Own result;
#pragma unroll
      for (int j = 0; j < kOwn; ++j) {
        result[j] = kInLogs ? Real(logs[j] - best) : exp_of_negative(Real(logs[j] - best));
      }
      return result;
    }
  }

  // An inactive group only keeps the warp in step. A best path `stays` after its last step.
  __device__ void step(const Own& emitted, Real* kept, bool active, bool stays) {
#pragma unroll
    for (int r = 0; r < Rows; ++r) step_row(predicted[r], emitted, kept, active, stays);
  }

  __device__ void step_row(Own& row, const Own& emitted, Real* kept, bool active, bool stays) {
    Own joint, next;
#pragma unroll
    for (int j = 0; j < kOwn; ++j) joint[j] = kInLogs ? row[j] + emitted[j] : row[j] * emitted[j];
#pragma unroll
    for (int at = 0; at < kWidth; ++at) {
      const Real source = Base::gather(joint, at);
#pragma unroll
      for (int j = 0; j < kOwn; ++j) {
        const Real term = kInLogs ? source + entries[at][j] : source * entries[at][j];
        next[j] = at == 0 ? term : kInLogs ? max(next[j], term) : next[j] + term;
      }
    }
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
      if (active) row[j] = kInLogs && stays ? joint[j] : next[j];
      if (active && !kInLogs) smallest = min(smallest, next[j]);
    }
    if constexpr (Keep != kNothing) {
      if constexpr (!kInLogs) Base::normalise(joint);
#pragma unroll
      for (int j = 0; j < kOwn && !kInLogs && Keep == kLogs; ++j) joint[j] = log(joint[j]);
      if (active) Base::write(kept, joint);
    }
  }

  __device__ void rescale() {
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      if constexpr (kInLogs) {
        const Real top = level_of(reduce(predicted[r], Max()));
        taken[r] += top;
#pragma unroll
        for (int j = 0; j < kOwn; ++j) predicted[r][j] -= top;
      } else {
        const int shift = exponent_of(reduce(predicted[r], Sum()));
        taken[r] += shift;
#pragma unroll
        for (int j = 0; j < kOwn; ++j) predicted[r][j] *= power_of_two<Real>(-shift);
      }
    }
  }

  __device__ bool is_lost() {
    doubtful |= smallest < underflow_guard<Real>(kWidth);
    return warp_reduce<Lanes>(int(doubtful), Max());
  }

  // Writes a recursion's total and end, where there are places for them. The warp calls this.
  __device__ void finish(int r, double shift, bool lost, bool scaled, double* total,
                         double* end) const {
    Own own;
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
      own[j] = exists(state(j)) ? predicted[r][j] : kInLogs ? -infinity<Real>() : 0;
    }
    const double rest = kInLogs ? double(reduce(own, Max())) : log(double(reduce(own, Sum())));
    const double scale = shift + level + taken[r] * (kInLogs ? 1 : kLn2);
    if (total && Base::rank() == 0) *total = lost ? not_a_number<double>() : scale + rest;
#pragma unroll
    for (int j = 0; j < kOwn; ++j) {
      if (!end || !exists(state(j))) break;
      end[state(j)] = (kInLogs ? own[j] : log(double(own[j]))) + (scaled ? scale : -level_of(rest));
    }
  }
};

// Writing a table needs many warps at once. Where a few spills buy a fourth block, insist on it.
template <typename Real, typename Emission, int States, int Keep, bool Varying>
constexpr int kLeastBlocks =
    4 * (Keep != kNothing && Emission::kListed && !Varying && sizeof(Real) == 4 && States > 8);

template <typename Real, typename Emission, int States, int Lanes, int Rows, int PathRule, int Keep,
          bool Varying>
__global__ void __launch_bounds__(128, kLeastBlocks<Real, Emission, States, Keep, Varying>)
    forward_in_registers(const Task* __restrict__ tasks, Index n_tasks, Index units, Sizes sizes,
                         const typename Emission::Stored* __restrict__ observations,
                         const double* __restrict__ log_transitions,  // (models, matrices, S, S)
                         const double* __restrict__ entries,          // (entries, S)
                         double* __restrict__ totals,                 // (slots,)
                         double* __restrict__ ends,                   // (slots, S) or null
                         Real* __restrict__ table,                    // (rows, S) or null
                         const typename Emission::Entry* __restrict__ emissions,
                         const double* __restrict__ shifts,
                         const Real* __restrict__ transitions) {  // as the rule needs them
  constexpr int kChunk = Lanes * kRun;
  constexpr int kUnrolled = Emission::kListed && Lanes <= 4 && Keep == kNothing ? Lanes : 1;
  const Recursion task(tasks, n_tasks, global_thread_index() / Lanes * Rows, units, sizes, entries,
                       log_transitions);
  const Emission emission(observations, emissions, shifts, sizes, task.model);
  Chain<Real, Emission, States, Lanes, Rows, PathRule, Keep> chain(task.log_entry);
  const int rank = chain.rank();
  const auto load_matrix = [&](Index t) {
    chain.load(transitions + sizes.matrix(task.model, task.step + t) * (States * States));
  };
  Choose<Keep == kNothing, NoStage, Stage<Real, States, Lanes, kRun>> stage(table, task);
  if (!Varying) load_matrix(0);

  // While all the warp's recursions have steps to spare, each lane reads its share of the rows.
  // Those past the last repeat it, and write nothing.
  const Index in_common =
      warp_reduce(task.slot < 0 ? tasks[n_tasks - 1].n_steps - units : task.n_steps, Min());
  double own_shift = 0;
  Index t = 0;
  bool lost = false;
  if (!Varying && in_common > kChunk) {
    // Where registers are short, the cache holds the coming rows.
    constexpr bool kHolds = !kLeastBlocks<Real, Emission, States, Keep, Varying>;
    typename Emission::Stored ahead[kRun];
#pragma unroll
    for (int s = 0; s < kRun && kHolds; ++s)
      ahead[s] = emission.fetch(task.first_row + rank * kRun + s);
#pragma unroll 1
    for (; t + kChunk < in_common && __any_sync(kAllLanes, !lost); t += kChunk) {
      if constexpr (Emission::kListed && (Lanes == 1 || !kHolds)) {
        prefetch(observations + task.first_row +
                 min(t + rank * kRun + max(kFarAhead, kChunk), in_common - 1));
      }
      int codes[kRun];
#pragma unroll
      for (int s = 0; s < kRun; ++s) {
        const Index own = t + rank * kRun + s;
        if (!kHolds) ahead[s] = emission.fetch(task.first_row + own);
        const Reading reading = emission.read(ahead[s], task.first_row + own);
        if (kHolds) ahead[s] = emission.fetch(task.first_row + min(own + kChunk, in_common - 1));
        codes[s] = reading.code, own_shift += reading.shift;
        chain.doubtful |= reading.bad || reading.hard;
      }
#pragma unroll(kUnrolled)
      for (int reader = 0; reader < Lanes; ++reader) {
        const Index first = t + reader * kRun;
        if constexpr (Emission::kWeighed) {
#pragma unroll
          for (int s = 0; s < kRun; ++s)
            emission.expect(task.first_row + min(first + kRun + s, in_common - 1),
                            chain.clamped(chain.state(0)));
        }
        const auto emitted = [&](int s) {
          const int own = s == 0 ? codes[0] : s == 1 ? codes[1] : s == 2 ? codes[2] : codes[3];
          const int code = Lanes == 1 ? own : __shfl_sync(kAllLanes, own, reader, Lanes);
          return chain.emitted(emission, code, task.first_row + first + s, true);
        };
        if constexpr (Emission::kCheap) {
          const decltype(emitted(0)) run[kRun] = {emitted(0), emitted(1), emitted(2), emitted(3)};
#pragma unroll
          for (int s = 0; s < kRun; ++s) chain.step(run[s], stage.row(s), true, false);
        } else {
#pragma unroll 1
          for (int s = 0; s < kRun; ++s) chain.step(emitted(s), stage.row(s), true, false);
        }
        chain.rescale();
        stage.advance(kRun);
      }
      lost = chain.is_lost();
    }
  }

#pragma unroll 1
  for (; __any_sync(kAllLanes, t < task.n_steps && !lost); ++t) {
    const bool active = t < task.n_steps;
    const Index row = active ? task.first_row + t : 0;
    const Reading reading = emission.read(emission.fetch(row), row);
    if (active && rank == 0) own_shift += reading.shift;
    chain.doubtful |= active && (reading.bad || reading.hard);
    if (Varying) load_matrix(t);
    chain.step(chain.emitted(emission, reading.code, row, active), stage.row(0), active,
               task.last && t == task.n_steps - 1);
    if (t % kRun == kRun - 1) chain.rescale(), lost = chain.is_lost();
    stage.advance(1);
  }
  stage.flush();

  const double shift = warp_reduce<Lanes>(own_shift, Sum());
  lost = chain.is_lost() || task.n_steps == 0;
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    chain.finish(r, shift, lost, units, task.slot < 0 ? nullptr : totals + task.slot + r,
                 task.slot < 0 || !ends ? nullptr : ends + (task.slot + r) * States);
  }
}
