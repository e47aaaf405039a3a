// Goes through each sequence's transfers. borders[s, 0] is then the log probability of each state
// just before segment s given the earlier rows, and borders[s, 1] that of the later rows given each
// state at its end, both up to a constant.
//
// Launch: `Lanes` threads for each sequence and direction. Reference: _reference.chains.

#include "latent/pass.cuh"

template <int S, int Lanes>
__global__ void join(const Span* spans, Index n_spans,
                     const double* __restrict__ transfers,  // (segments, S, S)
                     double* borders) {                     // (segments, 2, S)
  const Index group = global_thread_index() / Lanes;
  const Span& span = spans[min(group / 2, n_spans - 1)];
  const Index count = group < 2 * n_spans ? ceil_div(span.n_rows, span.part_rows) : 0;
  const int lane = threadIdx.x % Lanes, is_back = group % 2, step = is_back ? -1 : 1;
  Index segment = span.first_part + (is_back ? count - 1 : 0);
  double* known = borders + (2 * segment + is_back) * S;
  for (int j = lane; count && j < S; j += Lanes) known[j] = 0;

  const Index most = warp_reduce(count, Max());
  for (Index done = 1; done < most; ++done, segment += step) {
    __syncwarp();
    double *next = known + 2 * S * step, top = -Limits<double>::kHuge, found[ceil_div(S, Lanes)];
    for (int j = lane; done < count && j < S; j += Lanes) {
      const double* own = transfers + segment * S * S + (is_back ? j * S : j);
      const int stride = is_back ? 1 : S;
      if (done + 1 < count) prefetch(own + step * S * S);
      double largest = -Limits<double>::kHuge, total = 0;
      for (int i = 0; i < S; ++i) largest = max(largest, known[i] + own[i * stride]);
#pragma unroll 4
      for (int i = 0; i < S; ++i) total += exp(known[i] + own[i * stride] - largest);
      top = max(top, found[j / Lanes] = largest + log(total));
    }
    top = warp_reduce<Lanes>(top, Max());
    for (int j = lane; done < count && j < S; j += Lanes) next[j] = found[j / Lanes] - top;
    known = next;
  }
}
