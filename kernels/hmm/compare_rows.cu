// Whether some rows of two tables differ. Large entries are logs, and may differ in proportion.
//
// Launch: a thread for each entry. Reference: hmm._reference.rows_agree.

#include "common/base.cuh"

template <typename Real>
__global__ void compare_rows(const Real* __restrict__ found, const Index* __restrict__ found_rows,
                             const double* __restrict__ guessed,
                             const Index* __restrict__ guessed_rows, Index n_rows, Index n_states,
                             double tolerance, int* differ) {
  const Index row = global_thread_index() / n_states, state = global_thread_index() % n_states;
  if (row >= n_rows) return;
  const double a = found[found_rows[row] * n_states + state];
  const double b = guessed[guessed_rows[row] * n_states + state];
  if (a != b && !(fabs(a - b) <= tolerance * max(min(fabs(a), fabs(b)) / 4, 1.0))) *differ = 1;
}
