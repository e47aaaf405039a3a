// Goes through each sequence's transfers. borders[s, 0] is then the log probability of each state
// just before segment s given the earlier rows, and borders[s, 1] that of the later rows given each
// state at its end, both up to a constant.
//
// Launch: two warps for each sequence, one for each direction. Reference: _reference.chains.

#include "latent/pass.cuh"

__global__ void join(const Span* spans, Index n_spans, Index n_states,
                     const double* __restrict__ transfers,  // (segments, S, S)
                     double* borders) {                     // (segments, 2, S)
  const Index warp = global_thread_index() / kWarpSize;
  if (warp >= 2 * n_spans) return;
  const Span& span = spans[warp / 2];
  const Index count = ceil_div(span.n_rows, span.part_rows);
  if (count < 2) return;
  const int n = n_states, is_back = warp % 2, step = is_back ? -1 : 1;
  Index segment = span.first_part + (is_back ? count - 1 : 0);
  double* known = borders + (2 * segment + is_back) * n;
  for (int j = lane_index(); j < n; j += kWarpSize) known[j] = 0;

  for (Index done = 1; done < count; ++done, segment += step) {
    __syncwarp();
    double *next = known + 2 * n * step, top = -Limits<double>::kHuge;
    for (int j = lane_index(); j < n; j += kWarpSize) {
      const double* own = transfers + segment * n * n + (is_back ? j * n : j);
      const int stride = is_back ? 1 : n;
      double largest = -Limits<double>::kHuge, total = 0;
      for (int i = 0; i < n; ++i) largest = max(largest, known[i] + own[i * stride]);
      for (int i = 0; i < n; ++i) total += exp(known[i] + own[i * stride] - largest);
      top = max(top, next[j] = largest + log(total));
    }
    top = warp_reduce(top, Max());
    for (int j = lane_index(); j < n; j += kWarpSize) next[j] -= top;
    known = next;
  }
}
