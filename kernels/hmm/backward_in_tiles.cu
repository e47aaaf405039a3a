// Smoothing for many states, by the formulas of backward_in_registers.cu. See in_tiles.cuh.
//
// Launch: a block a tile. Reference: hmm._reference.smooth.

#include "hmm/in_tiles.cuh"

template <typename Real, int Width, int Together, int ThreadGroup, bool TensorCores, bool OnChip>
__global__ void __launch_bounds__(Together* ThreadGroup, 1)
    backward_in_tiles(const Task* __restrict__ tasks, const Run* __restrict__ tiles, Index n_states,
                      const double* __restrict__ totals,
                      const double* __restrict__ exits,  // (slots, S), unless all tasks are last
                      const Real* filtered,
                      Real* smoothed,             // (rows, S), which may be the same
                      Real* __restrict__ ratios,  // (rows, S) or null
                      const Real* __restrict__ transitions, const Real* __restrict__ transposes,
                      unsigned char* buffer, Index block_bytes) {
  const Tile<Real, Width, Together, ThreadGroup, TensorCores> tile(
      block_workspace<Real, OnChip>(buffer, block_bytes));
  const Run run = tiles[blockIdx.x];
  const Task task = tasks[run.first + min(Index(tile.own_task()), run.count - 1)];
  const Index matrix = task.model * Width * Width;
  const Index n_steps = tile.own_task() < run.count && !isnan(totals[task.slot]) ? task.n_steps : 0;
  const Index n_moves = n_steps - task.last, most = block_reduce(n_moves, Max());
  Real *input = tile.own_input(), *output = tile.own_output();
  // A thread keeps its states' probabilities from step to step, and reads a row ahead of its use.
  constexpr int kOwn = ceil_div(Width, ThreadGroup);
  Real later[kOwn] = {}, now[kOwn] = {}, ahead[kOwn] = {};
  const auto for_own_states = [&](Index t, auto visit) {
#pragma unroll(kOwn <= 16 ? kOwn : 4)
    for (int i = 0; i < kOwn; ++i) {
      const int j = tile.rank() + i * ThreadGroup;
      if (t >= 0 && j < n_states) visit(i, j, (task.table_row + t) * n_states + j);
    }
  };
  const auto fetch = [&](Index t) {
    for_own_states(t, [&](int i, int, Index at) { ahead[i] = filtered[at]; });
  };

  for_own_states(n_steps - 1, [&](int i, int j, Index at) {
    later[i] = task.last ? smoothed[at] = filtered[at] : Real(exits[task.slot * n_states + j]);
  });
  fetch(n_moves - 1);
  for (Index t = n_moves - 1; t >= n_moves - most; --t) {
    for_own_states(t, [&](int i, int j, Index) { input[j] = now[i] = ahead[i]; });
    fetch(t - 1);
    tile.multiply(transitions + matrix);
    for_own_states(t, [&](int i, int j, Index at) {
      const Real ratio = input[j] = later[i] * ordinary_reciprocal(output[j]);
      if (ratios) ratios[at] = ratio;
    });
    tile.multiply(transposes + matrix);
    Real total = 0;
    for_own_states(t, [&](int i, int j, Index) { total += later[i] = output[j] * now[i]; });
    const Real inverse = ordinary_reciprocal(warp_reduce<ThreadGroup>(total, Sum()));
    for_own_states(t, [&](int i, int, Index at) { smoothed[at] = later[i] *= inverse; });
  }
}
