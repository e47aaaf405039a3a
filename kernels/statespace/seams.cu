// Counts a mismatch for each segment of a series that does not meet the one before it.
//
// A seam is a vector and a matrix: a state's mean and covariance, or the score and the information.
// After a state come the variances of its last shocks, which count in judging what is small.
// A task's seams come in pairs, one at its start and one at its stop.
//
// Launch: a thread for each task. Reference: _statespace._reference.compare_seams.

#include "gpustats._statespace.records:SEAM_TOLERANCE"
#include "statespace/system.cuh"

__device__ bool seams_meet(const double* a, const double* b, const double* shocks, int size) {
  constexpr double kRounding = 16 * Limits<double>::kEpsilon;
  const auto deviation = [&](int i) {
    return sqrt(fabs(a[(1 + i) * size + i]) + (shocks ? shocks[i] : 0));
  };
  double widest = 0, furthest = 0;
  for (int i = 0; i < size; ++i)
    widest = max(widest, deviation(i)), furthest = max(furthest, fabs(a[i]));
  bool meet = true;
  for (int i = 0; i < size; ++i) {
    const double allowed = kSeamTolerance * deviation(i);
    meet &= fabs(a[i] - b[i]) <= allowed + kRounding * (widest + furthest);
    for (int j = 0, at = (1 + i) * size; j <= i; ++j, ++at) {
      meet &= fabs(a[at] - b[at]) <= allowed * deviation(j) + kRounding * square(widest);
    }
  }
  return meet;
}

__global__ void compare_seams(
    const Task* __restrict__ tasks,
    const double* __restrict__ seams,  // (tasks, n_seams, 2 size + size^2)
    double* __restrict__ totals,       // (tasks, width)
    Index n_tasks, Index n_seams, Index size, Index width) {
  const Index number = global_thread_index(), seam_width = size * (2 + size);
  if (number >= n_tasks || tasks[number].is_first) return;
  bool meet = true;
  for (Index which = 0; which < n_seams; which += 2) {
    const double* own = seams + (number * n_seams + which) * seam_width;
    const double* earlier = own - (n_seams - 1) * seam_width;
    meet &= seams_meet(own, earlier, which ? nullptr : earlier + seam_width - size, size);
  }
  totals[number * width + kMismatches] = !meet;
}
