// For each member and step, the values of a traced model that are the same for all its particles.
//
// Launch: a thread per member and step. Reference: smc._reference.playback.

#include "smc/traced.cuh"

template <typename Model>
__global__ void prepare_steps(const double* __restrict__ parameters, Index model_step,
                              const double* __restrict__ data,  // (members or 1, T, kColumns)
                              Index data_step,
                              double* __restrict__ rows,  // (members, T, kRowSize)
                              const StepRange* step_ranges, Rules rules, Index n_members) {
  const Index at = global_thread_index(), n_steps = rules.step_range.n_steps;
  if (at >= n_members * n_steps) return;
  const Index member = at / n_steps, i = at % n_steps;
  data += (member * data_step * n_steps + i) * Model::kColumns;
  const double t = double(StepRange::of(step_ranges, member, rules.step_range).first_step + i);
  reinterpret_cast<typename Model::Advance*>(rows)[at].prepare(
      parameters + member * model_step * Model::kParameters, data, t);
}
