// Fills a window's table from labels, or with random shares, in place of weighing and normalising.
//
// Launch: 256 threads, one group. Reference: mixture._reference.expectation.

#include "common/philox.cuh"
#include "mixture/window.cuh"

__global__ void __launch_bounds__(256)
    assign(const double* __restrict__ weights,  // (entries,) or null
           const Member* members, double* parameters, double* tables, WindowPlan plan,
           const int* __restrict__ labels,  // (entries,), or null to draw
           Uint64 key, Index first_number) {
  const Window<double> window(members, parameters, tables, plan);
  const Draws draws = {key, window.member.identity};
  for (int first = window.split * 256; first < window.n_rows; first += window.splits * 256) {
    const int row = first + threadIdx.x;
    const Index number = first_number + plan.first + row;
    const double weight = window.weight(weights, row);
    double total = 0;
    for (Index k = 0; weight > 0 && k < plan.layout.n_components; ++k) {
      const double share = labels ? labels[window.first_entry + row] == k
                                  : uniform<double>(draws.words(number, k, Site::kShare)[0]);
      window.log_joints(k)[row] = log(share);
      total += share;
    }
    window.peaks()[row] = 0;
    window.scales()[row] = total > 0 ? weight / total : 0;
  }
}
