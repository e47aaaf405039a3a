// The rows that a mixture explains worst, from a window's table. Row n runs for place n % size, and
// a place keeps the largest key: its row's surprise in float32, and then the complement of n /
// size.
//
// Launch: 256 threads, one group. Reference: mixture._reference.worst_rows.

#include "common/keys.cuh"
#include "common/logsumexp.cuh"
#include "mixture/window.cuh"

template <typename Stored, typename Real>
__global__ void __launch_bounds__(256)
    worst_rows(const Stored* __restrict__ x, const double* __restrict__ weights,
               const Member* members, double* parameters, Real* tables, WindowPlan plan,
               const double* __restrict__ blanks,  // (members, D): the surprise of a missing entry
               Uint64* keys,                       // (members, size), zero before the first window
               Index size) {
  const Window<Real> window(members, parameters, tables, plan);
  constexpr float kMost = Limits<float>::kHuge;  // It stands for NaN too.
  const Index n_dims = plan.layout.n_dims;
  for (int row = window.split * 256 + threadIdx.x; row < window.n_rows;
       row += window.splits * 256) {
    if (!(window.weight(weights, row) > 0)) continue;
    LogSumExp<Real> density;
    window.for_components(row, [&](Index, Real term) { density.add(term); });
    double surprise = -(density.value() + window.mixture.shift());
    for (Index j = 0; window.member.path == kGaps && j < n_dims; ++j) {
      if (isnan(x[(window.first_row + row) * n_dims + j]))
        surprise += blanks[window.position * n_dims + j];
    }
    const Uint64 rank = Keys<float>::of(surprise < kMost ? float(surprise) : kMost);
    const Index n = plan.first + row;
    const Uint64 key = rank << 32 | ~unsigned(n / size);
    Uint64* const place = keys + window.position * size + n % size;
    if (key > *place) atomicMax(place, key);
  }
}
