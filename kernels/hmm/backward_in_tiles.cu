// Smoothing for many states, by the formulas of backward_in_registers.cu. Every task is a whole
// sequence. See in_tiles.cuh.
//
// Launch: a block a tile. Reference: hmm._reference.smooth.

#include "hmm/in_tiles.cuh"

template <typename Real, int Width, int Together, int Team, bool Exact, bool OnChip>
__global__ void __launch_bounds__(Together* Team, 1)
    backward_in_tiles(const Task* __restrict__ tasks, const Run* __restrict__ tiles, Index n_states,
                      const double* __restrict__ totals, const Real* filtered,
                      Real* smoothed,             // (rows, S), which may be the same
                      Real* __restrict__ ratios,  // (rows, S) or null
                      const Real* __restrict__ transitions, const Real* __restrict__ transposes,
                      unsigned char* buffer, Index block_bytes) {
  const Tile<Real, Width, Together, Team, Exact> tile(
      block_workspace<Real, OnChip>(buffer, block_bytes));
  const Run run = tiles[blockIdx.x];
  const Task task = tasks[run.first + min(Index(tile.own_task()), run.count - 1)];
  const Index matrix = task.model * Width * Width;
  const Index n_steps = tile.own_task() < run.count && !isnan(totals[task.slot]) ? task.n_steps : 0;
  const Index longest = block_reduce(n_steps, Max());
  Real *input = tile.own_input(), *output = tile.own_output();
  const auto for_own_states = [&](Index t, auto visit) {
    for (int j = tile.rank(); t >= 0 && j < n_states; j += Team)
      visit(j, (task.table_row + t) * n_states + j);
  };

  for_own_states(n_steps - 1, [&](int, Index at) { smoothed[at] = filtered[at]; });
  for (Index t = n_steps - 2; t >= n_steps - longest; --t) {
    for_own_states(t, [&](int j, Index at) { input[j] = filtered[at]; });
    tile.multiply(transitions + matrix);
    for_own_states(t, [&](int j, Index at) {
      input[j] = fast_divide(smoothed[at + n_states], output[j]);
      if (ratios) ratios[at] = input[j];
    });
    tile.multiply(transposes + matrix);
    Real total = 0;
    for_own_states(t, [&](int j, Index at) { total += output[j] *= filtered[at]; });
    total = warp_reduce<Team>(total, Sum());
    for_own_states(t, [&](int j, Index at) { smoothed[at] = fast_divide(output[j], total); });
  }
}
