// Every state's log density at every row of some tasks, as `Weighed` of emissions.cuh reads them.
//
// Launch: `n_warps` warps for each task. Reference: hmm._reference.emissions.log_densities.

#include "common/warp.cuh"
#include "hmm/emissions.cuh"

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
  for (Index t = global_thread_index() % n_threads; t < task.n_steps; t += n_threads) {
    const Index row = task.first_row + t;
    const Reading reading = emission.read(emission.fetch(row), row);
    double* own = densities + (task.table_row + t) * (1 + sizes.n_states);
    own[0] = reading.bad ? not_a_number<double>() : reading.shift;
#pragma unroll 1
    for (int state = 0; state < sizes.n_states; ++state) {
      own[1 + state] = emission.log_density(reading.code, row, state);
    }
  }
}
