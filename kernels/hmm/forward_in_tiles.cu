// The sum over paths for many states. See in_tiles.cuh and records.cuh.
//
// Launch: a block a tile. Reference: hmm._reference.forward.

#include "hmm/emissions.cuh"
#include "hmm/in_tiles.cuh"

template <typename Real, typename Emission, int Width, int Together, int ThreadGroup,
          bool TensorCores, int Keep, bool OnChip>
__global__ void __launch_bounds__(Together* ThreadGroup, 1)
    forward_in_tiles(const Task* __restrict__ tasks, const Run* __restrict__ tiles, Sizes sizes,
                     const typename Emission::Stored* __restrict__ observations,
                     const double* __restrict__ entries, double* __restrict__ totals,
                     double* __restrict__ ends, Real* __restrict__ table,
                     const typename Emission::Entry* __restrict__ emissions,
                     const double* __restrict__ shifts,
                     const Real* __restrict__ transitions,  // (models, Width, Width)
                     unsigned char* buffer, Index block_bytes) {
  using Entry = typename Emission::Entry;
  const int n_states = sizes.n_states;
  const Tile<Real, Width, Together, ThreadGroup, TensorCores> tile(
      block_workspace<Real, OnChip>(buffer, block_bytes));
  const Run run = tiles[blockIdx.x];
  const Recursion task(tasks + run.first, run.count, tile.own_task(), 0, sizes, entries, nullptr);
  const Emission emission(observations, emissions, shifts, sizes, task.model);
  Real *joint = tile.own_input(), *predicted = tile.own_output();
  const auto for_own_states = [&](bool active, auto visit) {
    for (int j = tile.rank(); active && j < n_states; j += ThreadGroup) visit(j);
  };
  for (int j = tile.rank(); j < Width; j += ThreadGroup) {
    predicted[j] = j < n_states ? Real(exp(task.log_entry[j])) : 0;
  }
  __syncwarp();

  double scale = 0;
  Real total = 1;
  bool lost = task.n_steps == 0;
  typename Emission::Stored ahead = {};
  if (!lost) ahead = emission.fetch(task.first_row);
  for (Index t = 0;; ++t) {
    const bool active = t < task.n_steps && !lost;
    const Index row = active ? task.first_row + t : 0;
    Reading reading = {};
    if (active)
      reading = emission.read(ahead, row), ahead = emission.fetch(row + (t + 1 < task.n_steps));

    // A thread takes four states at a time. The log densities of its first four are kept.
    const auto weigh = [&](int j) {
      Vector<Entry, 4> logs = {};
#pragma unroll(Emission::kCheap ? 4 : 1)
      for (int e = 0; e < 4; ++e) {
        if (active) logs[e] = emission.log_density(reading.code, row, min(j + e, n_states - 1));
      }
      return logs;
    };
    Entry best = 0;
    Vector<Entry, 4> first_logs = {};
    if constexpr (!Emission::kListed) {
      best = -infinity<Entry>();
#pragma unroll 1
      for (int j = 4 * tile.rank(); j < n_states; j += 4 * ThreadGroup) {
        const Vector<Entry, 4> logs = weigh(j);
        if (j < 4 * ThreadGroup) first_logs = logs;
        if constexpr (Emission::kWeighed) emission.expect(row + (t + 1 < task.n_steps), j);
        best = max(best, max(max(logs[0], logs[1]), max(logs[2], logs[3])));
      }
      best = warp_reduce<ThreadGroup>(best, Max());
    }
    const int shift = exponent_of(total);
    Real sum = 0, smallest = 1;
    // Listed emissions are padded, so nothing branches and their loads are in flight together.
    constexpr bool kWhole = Emission::kListed && Width % (4 * ThreadGroup) == 0;
#pragma unroll(Emission::kListed ? 8 : 1)
    for (int first = 0; first < Width; first += 4 * ThreadGroup) {
      const int j = first + 4 * tile.rank();
      if (!kWhole && j >= n_states) break;
      Vector<Real, 4> values = load_vector<4>(predicted + j), emitted = {};
      if constexpr (Emission::kListed) {
        emitted = load_vector<4>(emission.listed(reading.code) + j);
      } else {
        const Vector<Entry, 4> logs = j < 4 * ThreadGroup ? first_logs : weigh(j);
#pragma unroll
        for (int e = 0; e < 4; ++e) emitted[e] = exp_of_negative(Real(logs[e] - best));
      }
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        const bool exists = j + e < n_states;
        smallest = min(smallest, exists ? values[e] : 1);
        sum += values[e] = exists ? values[e] * power_of_two<Real>(-shift) * emitted[e] : 0;
      }
      if (active) store_vector(joint + j, values);
    }
    sum = warp_reduce<ThreadGroup>(sum, Sum());
    smallest = warp_reduce<ThreadGroup>(smallest, Min());
    lost |= t > 0 && !(smallest >= underflow_guard<Real>(n_states));
    if (active) {
      total = sum, scale += shift * kLn2 + reading.shift + best;
      lost |= reading.bad || reading.hard || Emission::is_far(best) || !isfinite(sum);
    }
    if constexpr (Keep != kNothing) {
      __syncwarp();
      const Real inverse = ordinary_reciprocal(total);
      for_own_states(active, [&](int j) {
        const Real filtered = joint[j] * inverse;
        table[(task.table_row + t) * n_states + j] = Keep == kLogs ? log(filtered) : filtered;
      });
    }
    // A task that has ended keeps its input, so every later product gives its end again.
    if (!__syncthreads_or(active)) break;
    tile.multiply(transitions + task.model * Width * Width);
  }

  if (task.slot < 0) return;
  if (tile.rank() == 0)
    totals[task.slot] = lost ? not_a_number<double>() : scale + log(double(total));
  for_own_states(
      ends, [&](int j) { ends[task.slot * n_states + j] = log(double(predicted[j]) / total); });
}
