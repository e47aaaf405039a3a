// The forward recursion in logs, for the tasks whose total is NaN, or for all. It flags bad rows,
// and adds the first step's emissions to every transfer matrix. See in_logs.cuh.
//
// Launch: a thread group a recursion. Reference: hmm._reference.forward.

#include "hmm/in_logs.cuh"

template <typename Real, typename Emission, int ThreadGroup, int Held, int PathRule, int Keep,
          bool OnChip>
__global__ void __launch_bounds__(kThreads)
    forward_in_logs(const Task* __restrict__ tasks, Index n_tasks, Index units, Sizes sizes,
                    const typename Emission::Stored* __restrict__ observations,
                    const double* __restrict__ log_transitions, const double* __restrict__ entries,
                    double* totals, double* ends,
                    Real* __restrict__ table,  // as in the fast kernels
                    const double* __restrict__ emissions, const double* __restrict__ shifts,
                    const int* __restrict__ sources, Index n_sources, Index all,
                    unsigned char* buffer, Index block_bytes, int* flag) {
  using Chain = LogChain<Real, ThreadGroup, Held, PathRule>;
  const Index n_states = sizes.n_states;
  const Recursion task(tasks, n_tasks, global_thread_index() / ThreadGroup, units, sizes, entries,
                       log_transitions);
  const Emission emission(observations, emissions, shifts, sizes, task.model);
  const bool wanted = task.slot >= 0 && (all || isnan(totals[task.slot]));

  double first = 0;
  if (units && task.slot >= 0) {
    const Index row = task.first_row - 1;
    const Reading reading = emission.read(emission.fetch(row), row);
    first = reading.shift + emission.log_density(reading.code, row, task.unit);
    if (reading.bad) first = not_a_number<double>(), raise_flag(flag);
    for (int j = threadIdx.x % ThreadGroup; j < n_states && !wanted; j += ThreadGroup) {
      ends[task.slot * n_states + j] += first;
    }
  }
  if (!group_reduce<Chain::kInStep>(int(wanted), Max())) return;

  Chain chain(Neighbours(sources, n_sources, n_states, task.model),
              log_transitions + sizes.matrix(task.model, 0) * n_states * n_states,
              block_workspace<double, OnChip>(buffer, block_bytes) + Chain::offset(2 * n_states));
  const double total = chain.template forward<Keep != kNothing>(
      task, wanted ? task.n_steps : 0, emission, sizes, log_transitions,
      [&](Index t, int j, double value, bool possible) {
        const Real probability = possible ? fast_exp(Real(value)) : not_a_number<Real>();
        table[(task.table_row + t) * n_states + j] = Keep == kLogs ? Real(value) : probability;
      });
  if (wanted && chain.rank == 0) totals[task.slot] = total;
  if (wanted && isnan(total)) raise_flag(flag);
  chain.for_own_states(wanted && ends, [&](int j) {
    const double end = task.n_steps == 0                ? task.log_entry[j]
                       : PathRule == kBest && task.last ? chain.joint[j]
                                                        : chain.predict(j);
    ends[task.slot * n_states + j] = units || isnan(total) ? end + total + first : end;
  });
}
