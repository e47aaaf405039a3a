// A process covariance that is v v', and the derivatives by v. Traced, it would take D^2
// operations.
//
// A row of entries has Q from `process` on and v from `shock` on. The stationary states are the
// last n, and their part of Q stands again from `block` on.
//
// Launch: a thread for each entry of v, of each model or task. Reference: _reference.entries.

#include "statespace/system.cuh"

struct ShockSlots {
#include "gpustats._statespace.records:ShockSlots"

  // Calls visit(j, slot) for each copy of each entry (j, i) of Q.
  template <typename Visit>
  __device__ void each_in_column(Index i, Visit visit) const {
    const Index skipped = size - n;
    for (Index j = 0; j < size; ++j) {
      visit(j, process + j * size + i);
      if (i >= skipped && j >= skipped) visit(j, block + (j - skipped) * n + i - skipped);
    }
  }
};

__global__ void spread_shock(double* fixed,  // (count, width)
                             Index count, ShockSlots slots) {
  const Index model = global_thread_index() / slots.size, i = global_thread_index() % slots.size;
  if (model >= count) return;
  double* entries = fixed + model * slots.width;
  const double* v = entries + slots.shock;
  slots.each_in_column(i, [&](Index j, Index slot) { entries[slot] = v[j] * v[i]; });
}

// The derivatives by Q are symmetric.
__global__ void through_shock(const Task* __restrict__ tasks,
                              const double* __restrict__ fixed,  // (models, width)
                              double* totals,                    // (count, kEnd + width)
                              Index count, ShockSlots slots) {
  const Index number = global_thread_index() / slots.size, i = global_thread_index() % slots.size;
  if (number >= count) return;
  const double* v = fixed + tasks[number].model * slots.width + slots.shock;
  double *slopes = totals + number * (kEnd + slots.width) + kEnd, total = 0;
  slots.each_in_column(i, [&](Index j, Index slot) { total += slopes[slot] * v[j]; });
  slopes[slots.shock + i] = 2 * total;
}
