// Each row's log density, label or responsibilities, from a window's table. A member with a row
// that the table does not resolve gets a setback.
//
// Launch: 256 threads, one group. Reference: mixture._reference.score.

#include "common/logsumexp.cuh"
#include "mixture/window.cuh"

// Beyond this size, float32's rounding of a log joint density passes 3e-5.
constexpr float kFarOut = 256;

template <typename Stored, typename Real>
__global__ void __launch_bounds__(256)
    score(Member* members, double* parameters, Real* tables, WindowPlan plan,
          Stored* __restrict__ log_density,         // (entries,) or null
          Index* __restrict__ labels,               // (entries,) or null
          Stored* __restrict__ responsibilities) {  // (entries, K) or null
  const Window<Real> window(members, parameters, tables, plan);
  const Index n_components = plan.layout.n_components;
  for (int row = window.split * 256 + threadIdx.x; row < window.n_rows;
       row += window.splits * 256) {
    const Index at = window.first_entry + row;
    const Real* column = window.table + row;
    LogSumExp<Real> density;
    Index label = -1;
    window.for_components(row, [&](Index k, Real term) {
      if (term > density.largest) label = k;
      density.add(term);
    });
    const double value = density.value() + window.mixture.shift();
    // A log density needs only relative accuracy; differences between components need more.
    const double room = kFarOut * (log_density ? max(fabs(value), 1.0) : 1.0);
    if (!isfinite(value) || (sizeof(Real) == 4 && fabs(density.largest) > room)) {
      members[window.position].setbacks = 1;
    }
    if (log_density) log_density[at] = Stored(value);
    if (labels) labels[at] = isnan(value) ? -1 : label;
    for (Index k = 0; responsibilities && k < n_components; ++k) {
      responsibilities[at * n_components + k] = Stored(density.share(column[k * window.width]));
    }
  }
}
