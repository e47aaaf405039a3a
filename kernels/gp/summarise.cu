// The log marginal likelihood from a factor, or NaN where a pivot was lost. Neither cuSOLVER nor
// factor.cu reports a failure, but each leaves a diagonal entry that is not positive.
//
// Launch: a block per task. Reference: gp._reference.matrices.summarise.

#include "common/block.cuh"
#include "gp/problem.cuh"

template <typename Stored, typename Real>
__global__ void __launch_bounds__(512)
    summarise(const Stored* __restrict__ y, const double* __restrict__ priors,
              const Task* __restrict__ tasks,
              const double* __restrict__ jitters,  // (tasks,) or null
              const Real* __restrict__ factors,    // (tasks, size, size)
              const Real* __restrict__ diagonals,  // (tasks, size)
              const Real* __restrict__ whitened,   // (tasks, n_targets, size)
              double* __restrict__ summary,        // (all tasks, 2)
              Index prior_width, Index n_outputs, Index n_targets, Index size, int* flag) {
  const Index position = blockIdx.x;
  const Task task = tasks[position];
  const double scale = priors[task.prior * prior_width + kScale];
  double total = 0 * scale;
  for (Index i = threadIdx.x; i < task.n_points; i += blockDim.x) {
    if (isnan(y[task.first_target + i * n_outputs])) continue;
    const Real root = factors[(position * size + i) * size + i];
    double squared = 0;
    for (Index output = 0; output < n_targets; ++output) {
      squared += square(double(whitened[(position * n_targets + output) * size + i]));
    }
    total += root > 0 && is_sound(square(root), diagonals[position * size + i], task.n_points)
                 ? n_targets * log_likelihood_term(square(double(root)), squared / n_targets, scale)
                 : not_a_number<double>();
  }
  total = block_reduce(total, Sum());
  if (threadIdx.x > 0) return;
  store_vector<2>(summary + 2 * task.index, {total, jitters ? jitters[position] : 0});
  if (isnan(total)) raise_flag(flag);
}
