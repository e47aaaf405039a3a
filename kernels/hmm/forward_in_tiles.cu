// The sum over paths for many states. See in_tiles.cuh and records.cuh.
//
// Launch: a block a tile. Reference: hmm._reference.forward.

#include "hmm/emissions.cuh"
#include "hmm/in_tiles.cuh"

template <typename Real, typename Emission, int Width, int Together, int ThreadGroup, bool Exact,
          int Keep, bool OnChip>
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
  const Tile<Real, Width, Together, ThreadGroup, Exact> tile(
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
    const Index row = task.first_row + t;
    Reading reading = {};
    if (active)
      reading = emission.read(ahead, row), ahead = emission.fetch(row + (t + 1 < task.n_steps));

    Entry best = 0;
    if constexpr (!Emission::kListed) {
      best = -infinity<Entry>();
      for_own_states(active,
                     [&](int j) { best = max(best, emission.log_density(reading.code, row, j)); });
      best = warp_reduce<ThreadGroup>(best, Max());
    }
    const int shift = exponent_of(total);
    Real sum = 0, smallest = 1;
#pragma unroll(Emission::kListed ? 8 : 1)
    for (int j = 4 * tile.rank(); j < n_states; j += 4 * ThreadGroup) {
      Vector<Real, 4> values = load_vector<4>(predicted + j), emitted = {};
      if constexpr (Emission::kListed) emitted = load_vector<4>(emission.listed(reading.code) + j);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        if (j + e >= n_states) break;
        if (!Emission::kListed && active) {
          emitted[e] = fast_exp(Real(emission.log_density(reading.code, row, j + e) - best));
        }
        smallest = min(smallest, values[e]);
        sum += values[e] = values[e] * power_of_two<Real>(-shift) * emitted[e];
      }
      if (active) store_vector(joint + j, values);
    }
    sum = warp_reduce<ThreadGroup>(sum, Sum());
    smallest = warp_reduce<ThreadGroup>(smallest, Min());
    lost |= t > 0 && !(smallest >= underflow_guard<Real>(n_states));
    if (active) {
      total = sum, scale += shift * kLn2 + reading.shift + best;
      lost |= reading.bad || reading.hard || Emission::is_far(best);
    }
    if constexpr (Keep != kNothing) {
      __syncwarp();
      for_own_states(active, [&](int j) {
        const Real filtered = fast_divide(joint[j], total);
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
