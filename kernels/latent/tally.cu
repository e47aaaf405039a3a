// Adds up the counts of a choice's categories, or the log-likelihood, over each part of a span.
//
// Launch: a warp for each part, unit and N categories. Reference: _reference.terms.Choice.

#include "latent/choices.cuh"

template <int What, int N>
__global__ void tally(PASS_PARAMETERS, double* __restrict__ partials, Index n_parts) {
  const Index n_units = term.n_classes * term.n_columns, n_groups = ceil_div(term.width, Index(N));
  const Index warp = global_thread_index() / kWarpSize, number = warp / (n_units * n_groups);
  if (number >= n_parts) return;
  const Index unit = warp / n_groups % n_units;
  const int first = warp % n_groups * N;
  const Part part(spans, n_spans, number);
  const Row start = FIRST_ROW_OF(spans[part.span]);
  const double* probabilities = start.unit(term, unit) + term.width;

  double sums[N] = {};
#pragma unroll 2
  for (Index t = part.start + lane_index(); t < part.stop; t += kWarpSize) {
    const Row row = start.after(t);
    const Counts<What> counts(row, layout, term, unit);
    if (counts.weight == 0) continue;
    double cells[N];
#pragma unroll
    for (int i = 0; i < N; ++i) cells[i] = counts.cell(min(first + i, int(term.width) - 1));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const bool is_move = What == Counted::kMoves && first + i < term.width;
      sums[i] += counts(cells[i], is_move ? probabilities[first + i] : 0);
    }
  }
  const double total = warp_transposed_sum(sums);
  double* own = partials + number * layout.n_sums + term.first_sum + unit * term.unit_sums;
  if (lane_index() < N && first + lane_index() < term.width) own[first + lane_index()] = total;
}
