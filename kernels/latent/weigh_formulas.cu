// Adds a term's log densities to each class's. A missing entry adds nothing.
//
// Launch: a thread for each row of the work table. Reference: _reference.terms.Formulas.

#include "latent/formulas.cuh"

constexpr int kTogether = 4;

template <typename Formula>
__global__ void weigh_formulas(PASS_PARAMETERS) {
  const Index place = global_thread_index();
  if (place >= layout.n_work_rows) return;
  const Span& span = spans[find_span<&Span::first_work>(spans, n_spans, place)];
  const Row row = FIRST_ROW_OF(span).after(place - span.first_work);
  const Design<Formula::kPredictors> design(row, term);
  // Classes that are taken together share whatever depends on the row alone.
  for (int first = 0; first < term.n_classes; first += kTogether) {
    double totals[kTogether] = {};
    for (int j = 0; j < term.n_columns; ++j) {
      const Observation<Formula> seen(row, layout, term, j);
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        if (!seen.is_seen || first + i >= term.n_classes) break;
        const int unit = (first + i) * int(term.n_columns) + j;
        const double rise = design.rise(row.unit(term, unit)) + seen.offset;
        totals[i] += formula_of<Formula>(row, term, unit).value(seen.x, rise, seen.trials);
      }
    }
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (first + i < term.n_classes) add_log_density(row, term, first + i, totals[i]);
    }
  }
}
