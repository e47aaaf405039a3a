// Every state's log density at every row of some tasks, as `Weighed` of emissions.cuh reads them.
//
// Launch: `n_warps` warps for each task. Reference: hmm._reference.emissions.log_densities.

#include "common/warp.cuh"
#include "hmm/emissions.cuh"

constexpr int kColumns = 16;  // that pass through shared memory at a time, so that writes coalesce

template <typename Emission>
__global__ void __launch_bounds__(128)
    weigh(const Task* __restrict__ tasks, Index n_tasks, Index n_warps, Sizes sizes,
          const typename Emission::Stored* __restrict__ observations,
          const double* __restrict__ emissions, const double* __restrict__ shifts,
          double* __restrict__ densities) {  // (table rows, 1 + S)
  const Index n_threads = n_warps * kWarpSize, index = global_thread_index() / n_threads;
  if (index >= n_tasks) return;
  const Task task = tasks[index];
  const Emission emission(observations, emissions, shifts, sizes, task.model);
  const int width = 1 + sizes.n_states, lane = lane_index();
  __shared__ double tiles[128 / kWarpSize][kWarpSize][kColumns + 1];
  auto& tile = tiles[warp_index()];
  for (Index top = global_thread_index() % n_threads - lane; top < task.n_steps; top += n_threads) {
    const int n_rows = min(task.n_steps - top, Index(kWarpSize));
    const Index row = task.first_row + top + min(lane, n_rows - 1);
    const Reading reading = emission.read(emission.fetch(row), row);
    tile[lane][0] = reading.bad ? not_a_number<double>() : reading.shift;
    for (int left = 0; left < width; left += kColumns) {
#pragma unroll 1
      for (int column = max(left, 1); column < min(left + kColumns, width); ++column) {
        tile[lane][column - left] = emission.log_density(reading.code, row, column - 1);
      }
      __syncwarp();
      const int column = left + lane % kColumns;
      for (int own = lane / kColumns; own < n_rows && column < width; own += kWarpSize / kColumns) {
        densities[(task.table_row + top + own) * width + column] = tile[own][column - left];
      }
      __syncwarp();
    }
  }
}
