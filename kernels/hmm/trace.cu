// Paths, from the last step back. Given the next state j, state i has the log weight
// table[t, i] + log A[i, j]; the best is taken, or one is drawn. A task with no such state gets -1.
//
// With `maps`, a task is traced from each state that may follow it, and only the state that it
// begins in is marked, as a matrix of 0 and -inf. The backward messages of those matrices then mark
// the state that does follow each task.
//
// Launch: `Lanes` threads for each task and chain, a chain being a draw or such a state. Reference:
// hmm._reference.trace.

#include "common/philox.cuh"
#include "hmm/in_registers.cuh"

constexpr int kNoState = 0x7fffffff;

// The lanes go through the states in strips, `Own` to a lane. weights(first) are this lane's log
// weights in the strip that begins there.
template <typename Real, int Lanes, int Own, int PathRule, typename Weights>
__device__ int choose(int end, Weights weights, double uniform) {
  const int rank = threadIdx.x % Lanes;
  const auto for_strips = [&](auto visit) {
    for (int first = 0; first < end; first += Lanes * Own)
      visit(first + rank * Own, weights(first));
  };
  Real top = -infinity<Real>();
  for_strips([&](int, const Vector<Real, Own>& own) {
#pragma unroll
    for (int j = 0; j < Own; ++j) top = max(top, own[j]);
  });
  top = warp_reduce<Lanes>(top, Max());
  const auto sum_of = [&](const Vector<Real, Own>& own) {
    double sum = 0;
#pragma unroll
    for (int j = 0; j < Own; ++j) sum += exp(own[j] - top);
    return sum;
  };
  double target = 0;
  if constexpr (PathRule == kSum) {
    for_strips([&](int, const Vector<Real, Own>& own) { target += sum_of(own); });
    target = uniform * warp_reduce<Lanes>(target, Sum());
  }

  int chosen = kNoState;
  for_strips([&](int first, const Vector<Real, Own>& own) {
    double left = target;  // of it, when the states before this lane's have taken their weights
    if constexpr (PathRule == kSum) {
      double sum = sum_of(own);
#pragma unroll
      for (int distance = 1; distance < Lanes; distance *= 2) {
        const double earlier = __shfl_up_sync(kAllLanes, sum, distance);
        if (rank >= distance) sum += earlier;
      }
      left -= sum - sum_of(own);
      target -= __shfl_sync(kAllLanes, sum, Lanes - 1, Lanes);
    }
#pragma unroll
    for (int j = 0; j < Own; ++j) {
      if constexpr (PathRule == kSum) left -= exp(own[j] - top);
      const bool yes = PathRule == kBest ? own[j] == top : left < 0 && own[j] > -infinity<Real>();
      if (yes) chosen = min(chosen, first + j);
    }
  });
  chosen = warp_reduce<Lanes>(chosen, Min());
  return top > -infinity<Real>() && chosen != kNoState ? chosen : -1;
}

// `States` is zero if there are too many for one strip.
template <typename Real, int States, int Lanes, int PathRule, bool Varying>
__global__ void __launch_bounds__(128)
    trace(const Task* __restrict__ tasks, Index n_tasks, Sizes sizes,
          const Real* __restrict__ table,       // (rows, S)
          const Real* __restrict__ arrivals,    // (models, matrices, S, S), log A transposed
          const double* __restrict__ messages,  // (slots, chains, S), unless all tasks are last
          double* __restrict__ maps,            // (slots, S, S) or null
          Index* __restrict__ paths,            // (draws, n_rows)
          Index n_rows, Index n_chains, Index first_draw, Uint64 key) {
  using Strip = Columns<Real, States ? States : Lanes, Lanes>;
  using Own = typename Strip::Own;
  constexpr int kAhead = States && PathRule == kBest ? 8 : 1;  // rows in flight
  const int n = States ? States : sizes.n_states, rank = Strip::rank();
  const Index index = global_thread_index() / Lanes, chain = index % n_chains;
  const Task task = tasks[min(index / n_chains, n_tasks - 1)];
  // A task that has a table is far shorter than 2^31 steps.
  const int n_steps = index / n_chains < n_tasks ? task.n_steps : 0,
            longest = warp_reduce(n_steps, Max());
  const Index draw = first_draw + (maps ? 0 : chain);
  if (longest == 0) return;
  const Real* rows = table + (n_steps ? task.table_row * n : 0);
  const Real* matrix = arrivals + sizes.matrix(task.model, 0) * n * n;
  Index* path = paths + draw * n_rows + task.result_row;
  const auto read = [&](const Real* row, int first) {
    return States ? Strip::read(row) : Own{row[min(first + rank, n - 1)]};
  };
  const auto fetch = [&](int t, int first) { return read(rows + Index(max(t, 0)) * n, first); };

  int state = maps || task.last ? chain % n : -1;
  for (int j = 0; j < n && !maps && !task.last; ++j) {
    if (messages[(task.slot * n_chains + chain) * n + j] == 0) state = j;
  }
  Own ahead[kAhead];
#pragma unroll
  for (int s = 0; s < kAhead; ++s) ahead[s] = fetch(n_steps - 1 - s, 0);
  bool leads_on = !task.last;
  int kept = -1;  // Each lane keeps one state in `Lanes`, so that they write a run at a time.
#pragma unroll 1
  for (int t = n_steps - 1; t >= n_steps - longest;) {
    // A wait for one load can be a wait for all, so the rows are taken before any is replaced.
    Own arrived[kAhead];
#pragma unroll
    for (int s = 0; s < kAhead; ++s) arrived[s] = ahead[s], ahead[s] = fetch(t - s - kAhead, 0);
#pragma unroll
    for (int s = 0; s < kAhead; ++s, --t) {
      if (Varying) matrix = arrivals + sizes.matrix(task.model, task.step + max(t, 0)) * n * n;
      const auto weights = [&](int first) {
        const Own arriving = read(matrix + Index(max(state, 0)) * n, first);
        Own own = first ? fetch(t, first) : arrived[s];
#pragma unroll
        for (int j = 0; j < Strip::kOwn; ++j) {
          if (leads_on) own[j] += arriving[j];
          if (States ? !Strip::exists(Strip::state(j)) : first + rank >= n)
            own[j] = -infinity<Real>();
        }
        return own;
      };
      const unsigned word =
          PathRule == kSum ? Draws{key, task.member}.words(draw, task.step + t, Site::kPath)[0] : 0;
      const int chosen = choose<Real, Lanes, Strip::kOwn, PathRule>(States ? 1 : n, weights,
                                                                    uniform<double>(word));
      leads_on = true;
      if (t >= 0 && state >= 0) state = chosen;
      const int place = t & (Lanes - 1);
      if (place == rank) kept = state;
      if (!maps && place == 0 && t >= 0 && t + rank < n_steps) path[t + rank] = kept;
    }
  }
  for (int i = rank; maps && n_steps > 0 && i < n; i += Lanes) {
    maps[(task.slot * n + i) * n + chain] = i == state ? 0 : -infinity<double>();
  }
}
