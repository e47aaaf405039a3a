// Paths, from the last step back. Given the next state j, state i has the log weight
// table[t, i] + log A[i, j]; the best is taken, or one is drawn. A task with no such state gets -1.
//
// With `maps`, a task is traced from each state that may follow it, and only the state that it
// begins in is marked, as a matrix of 0 and -inf. The backward messages of those matrices then mark
// the state that does follow each task.
//
// Launch: a team for each task and chain, a chain being a draw or such a state. Reference:
// hmm._reference.trace.

#include "common/block.cuh"
#include "common/philox.cuh"
#include "hmm/records.cuh"

// The first of the team's lanes that says yes, or -1.
template <int Team>
__device__ int first_in_team(bool yes) {
  const unsigned votes = __ballot_sync(kAllLanes, yes) >> (lane_index() & -Team);
  return __ffs(votes & kAllLanes >> (kWarpSize - Team)) - 1;
}

// weight(first) is the log weight of state first + rank.
template <typename Real, int Team, bool Wide, int Rule, typename Weight>
__device__ int choose(int n_states, Weight weight, double uniform) {
  const int end = Wide ? n_states : 1;
  Real top = -infinity<Real>();
  for (int first = 0; first < end; first += Team) top = max(top, weight(first));
  top = warp_reduce<Team>(top, Max());
  double target = 0, before = 0;
  if constexpr (Rule == kSum) {
    for (int first = 0; first < end; first += Team) target += exp(weight(first) - top);
    target = uniform * warp_reduce<Team>(target, Sum());
  }
  int chosen = -1;
  for (int first = 0; first < end; first += Team) {
    bool yes = weight(first) == top;
    if constexpr (Rule == kSum) {
      const double own = exp(weight(first) - top);
      double sum = own;
      for (int distance = 1; distance < Team; distance *= 2) {
        const double earlier = __shfl_up_sync(kAllLanes, sum, distance);
        if (threadIdx.x % Team >= distance) sum += earlier;
      }
      yes = own > 0 && before + sum > target;
      before += __shfl_sync(kAllLanes, sum, Team - 1, Team);
    }
    const int lane = first_in_team<Team>(yes);
    if (chosen < 0 && lane >= 0) chosen = first + lane;
  }
  return top > -infinity<Real>() ? chosen : -1;
}

template <typename Real, int Team, bool Wide, int Rule>
__global__ void __launch_bounds__(128)
    trace(const Task* __restrict__ tasks, Index n_tasks, Sizes sizes,
          const Real* __restrict__ table,       // (rows, S)
          const Real* __restrict__ arrivals,    // (models, matrices, S, S), log A transposed
          const double* __restrict__ messages,  // (slots, S), unless all tasks are last
          double* __restrict__ maps,            // (slots, S, S) or null
          Index* __restrict__ paths,            // (draws, n_rows)
          Index n_rows, Index n_chains, Index first_draw, Uint64 key) {
  constexpr int kAhead = Wide || Rule == kSum ? 1 : 8;  // rows in flight
  const int n = sizes.n_states, rank = threadIdx.x % Team, own = min(rank, n - 1);
  const Index index = global_thread_index() / Team, chain = index % n_chains;
  const Task task = tasks[min(index / n_chains, n_tasks - 1)];
  const Index n_steps = index / n_chains < n_tasks ? task.n_steps : 0;
  const Index draw = first_draw + (maps ? 0 : chain), longest = warp_reduce(n_steps, Max());
  const Real* rows = table + task.table_row * n;
  const Real* matrix = arrivals + sizes.matrix(task.model, 0) * n * n;
  Index* path = paths + draw * n_rows + task.result_row;
  const auto fetch = [&](Index t) { return !Wide && t >= 0 ? rows[t * n + own] : 0; };

  int state = maps || task.last ? chain % n : -1;
  for (int j = 0; j < n && !maps && !task.last; ++j) {
    if (messages[task.slot * n + j] == 0) state = j;
  }
  Real ahead[kAhead];
#pragma unroll
  for (int s = 0; s < kAhead; ++s) ahead[s] = fetch(n_steps - 1 - s);
  bool leads_on = !task.last;
  int kept = -1;  // Each lane keeps one state in Team, so that the team writes a run at a time.
#pragma unroll 1
  for (Index t = n_steps - 1; t >= n_steps - longest;) {
#pragma unroll
    for (int s = 0; s < kAhead; ++s, --t) {
      const Real here = ahead[s];
      ahead[s] = fetch(t - kAhead);
      if (sizes.n_matrices > 1 && t >= 0)
        matrix = arrivals + sizes.matrix(task.model, task.step + t) * n * n;
      const auto weight = [&](int first) {
        const int i = min(first + rank, n - 1);
        const Real arrival = matrix[Index(max(state, 0)) * n + i];
        const Real value = (Wide && t >= 0 ? rows[t * n + i] : here) + (leads_on ? arrival : 0);
        return first + rank < n && state >= 0 ? value : -infinity<Real>();
      };
      const unsigned word =
          Rule == kSum ? Draws{key, task.member}.words(draw, task.step + t, kSitePath)[0] : 0;
      const int chosen = choose<Real, Team, Wide, Rule>(n, weight, uniform<double>(word));
      leads_on = true;
      if (t < 0) continue;
      const int place = int(t) & (Team - 1);
      state = chosen, kept = place == rank ? chosen : kept;
      if (!maps && place == 0 && t + rank < n_steps) path[t + rank] = kept;
    }
  }
  if (maps && n_steps > 0 && rank < n) {
    maps[(task.slot * n + rank) * n + chain] = rank == state ? 0 : -infinity<double>();
  }
}
