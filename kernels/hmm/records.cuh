// What every kernel of hmm/ is handed.
//
// A recursion starts from the logs of the *predicted* probabilities of its first step, its entry,
// and ends with those of the step after its last. A fast kernel leaves a total of NaN where it
// cannot vouch for a task, and a kernel that works in logs then redoes that task.

#pragma once

#include "common/base.cuh"

enum PathRule {
#include "gpustats.hmm._records:PathRule"
};
enum Keep {
#include "gpustats.hmm._records:Keep"
};

struct Task {
#include "gpustats.hmm._records:TASK"
};

struct Run {
#include "gpustats.hmm._records:RUN"
};

struct Sizes {
#include "gpustats.hmm._records:SIZES"

  __device__ Index matrix(Index model, Index step) const {
    return model * n_matrices + min(step, n_matrices - 1);
  }
};

// One recursion. With `units`, a task has one from each state, which together give its transfer
// matrix. Such a recursion begins at the second step, from its state's row of the transitions.
struct Recursion : Task {
  const double* log_entry;
  Index unit;

  // Recursions past the last have no steps, and a slot of -1.
  __device__ Recursion(const Task* tasks, Index n_tasks, Index index, Index units,
                       const Sizes& sizes, const double* entries, const double* log_transitions) {
    const Index n = sizes.n_states, wanted = units ? index / n : index;
    static_cast<Task&>(*this) = tasks[min(wanted, n_tasks - 1)];
    unit = units ? index - wanted * n : 0;
    log_entry =
        units ? log_transitions + (sizes.matrix(model, step) * n + unit) * n : entries + entry * n;
    if (units) slot = slot * n + unit, ++first_row, ++step, --n_steps;
    if (wanted >= n_tasks) slot = -1, n_steps = 0;
  }
};

// A row of expected counts: the log-likelihood, then these three.
struct Counts {
  double* row;
  Index n_states, n_transitions;

  __device__ Counts(double* rows, Index bundle, Index width, Index n_states, Index n_transitions)
      : row(rows + bundle * width), n_states(n_states), n_transitions(n_transitions) {}
  __device__ double* initial() const { return row + 1; }
  __device__ double* transitions() const { return initial() + n_states; }
  __device__ double* emissions() const { return transitions() + n_transitions; }  // (entries, S)
};

// While the probabilities sum to less than 4 before a step, underflow takes less than 4 * tiny from
// each of the S terms of a predicted probability. Above this bound that is lost in rounding.
template <typename Real>
__device__ Real underflow_guard(Index n_states) {
  return Real(n_states) * (4 * Limits<Real>::kTiny / Limits<Real>::kEpsilon);
}

// What to subtract from logs whose largest is `top`: all of them may be -inf.
template <typename Real>
__device__ Real level_of(Real top) {
  return top > -infinity<Real>() ? top : 0;
}
