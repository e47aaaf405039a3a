// transfers[s, i, j] = log p(the rows of segment s, and state j at its last | state i before it).
// A sequence's first segment has the same for every i. A sequence of one segment needs none.
//
// Launch: a thread for each segment and each R of its S rows. Reference: _reference.chains.

#include "latent/chain.cuh"

template <int S, int P, int R>
__global__ void transfer(PASS_PARAMETERS, double* __restrict__ transfers, Index n_segments) {
  const Index segment = global_thread_index() / (S / R);
  const int first = global_thread_index() % (S / R) * R;
  if (segment >= n_segments) return;
  const Part part(spans, n_spans, segment);
  const Span& span = spans[part.span];
  if (span.n_rows <= span.part_rows) return;
  const Row start = FIRST_ROW_OF(span);

  Filter<S, P> filters[R];
  for_each_state<R>([&](int r) {
    for_each_state<S>(
        [&](int j) { filters[r].filtered[j] = j == first + r ? 1 : -infinity<double>(); });
    if (part.start == 0) filters[r].open(start, term);
  });
  for (Index t = max(part.start, Index(1)); t < part.stop; ++t) {
    const Row row = start.after(t);
    const Moves<S, P> moves(row, term);
    const Densities<S> densities(row);
    for_each_state<R>([&](int r) { filters[r].advance(row, term, moves, densities); });
  }
  for_each_state<R>([&](int r) {
    double* own = transfers + (segment * S + first + r) * S;
    const double total = filters[r].log_likelihood();
    for_each_state<S>([&](int j) { own[j] = total + log_of_filtered(filters[r].filtered[j]); });
  });
}
