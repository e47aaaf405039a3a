// From a run's entry and its log backward message, those of each of its matrices. For a run that
// spans a sequence, the message is zero, and the total and the end are written too. A matrix's exit
// is the smoothed probabilities of the step after it.
//
// Launch: blocks of two warps, one for each direction, with S lanes a run, rounded up to a power of
// two. Reference: hmm._reference.descend.

#include "hmm/log_products.cuh"

// A vector of logs, an entry to a lane. The whole warp calls these.
template <int PathRule, int States>
struct Message {
  static constexpr int kLanes = next_power_of_two(States);
  double value;

  __device__ static bool owner() { return threadIdx.x % kLanes < States; }
  __device__ explicit Message(double own) : value(owner() ? own : -infinity<double>()) {}

  __device__ double total() const {
    const double top = warp_reduce<kLanes>(value, Max());
    const double sum = warp_reduce<kLanes>(
        PathRule == kSum || isnan(value) ? exp(value - level_of(top)) : 0, Sum());
    return top + (PathRule == kSum ? log(sum) : sum);
  }

  // Multiplies it by a column, or a row, of a matrix. Takes the largest entry out, and returns it.
  __device__ double advance(const double* line, int stride, bool active) {
    __shared__ double all[2 * kWarpSize];
    all[threadIdx.x] = value;
    __syncwarp();
    const double* own = all + threadIdx.x / kLanes * kLanes;
    const double next = combine<PathRule, States>([&](int k) { return own[k] + line[k * stride]; });
    __syncwarp();
    const double level = level_of(warp_reduce<kLanes>(next, Max()));
    if (active && owner()) value = next - level;
    return active ? level : 0;
  }
};

// Any pointer but the first two may be null.
template <int PathRule, int States>
__global__ void __launch_bounds__(2 * kWarpSize)
    descend(const Run* __restrict__ runs, Index n_runs, const double* __restrict__ matrices,
            const double* __restrict__ scales, const double* __restrict__ run_entries,
            const double* __restrict__ run_messages, double* __restrict__ totals,
            double* __restrict__ ends, double* __restrict__ entries, double* messages,
            double* exits) {
  using Logs = Message<PathRule, States>;
  const Index wanted = (Index(blockIdx.x) * kWarpSize + lane_index()) / Logs::kLanes;
  const Index index = min(wanted, n_runs - 1);
  const Run run = runs[index];
  const int j = Logs::owner() ? threadIdx.x % Logs::kLanes : 0;
  const int count = wanted < n_runs ? run.count : 0, most = warp_reduce(count, Max());

  if (warp_index() == 0 && run_entries) {
    Logs entry(run_entries[run.entry * States + j]);
    double total = 0;
    for (int place = 0; place < most; ++place) {
      const Index m = run.first + (place < count ? place : 0);
      const bool writes = place < count && Logs::owner();
      if (entries) {
        // Only segments, which have no scales, need entries that sum to one.
        const double level = scales ? 0 : level_of(entry.total());
        if (writes) entries[m * States + j] = entry.value - level;
      }
      total += entry.advance(matrices + m * States * States + j, States, place < count);
      if (scales && place < count) total += scales[m];
      if (exits && writes) exits[m * States + j] = entry.value;
    }
    const double rest = entry.total();
    if (count && totals && threadIdx.x % Logs::kLanes == 0) totals[run.slot] = total + rest;
    if (count && ends && Logs::owner()) ends[run.slot * States + j] = entry.value - level_of(rest);
  }
  if (warp_index() == 1 && messages) {
    Logs message(run_messages ? run_messages[index * States + j] : 0);
    for (int place = most - 1; place >= 0; --place) {
      const Index m = run.first + (place < count ? place : 0);
      if (place < count && Logs::owner()) messages[m * States + j] = message.value;
      if (place > 0) message.advance(matrices + (m * States + j) * States, 1, place < count);
    }
  }
  if (!exits) return;
  __syncthreads();
  for (int place = warp_index(); place < most; place += 2) {
    const Index at = (run.first + place) * States + j;
    const bool writes = place < count && Logs::owner();
    const Logs both(writes ? messages[at] + exits[at] : 0);
    const double total = both.total();
    if (writes) exits[at] = exp(both.value - total);
  }
}
