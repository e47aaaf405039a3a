// Adds a term's log densities to each class's. A missing entry adds nothing.
//
// Launch: a thread for each row of the work table. Reference: _reference.terms.Formulas.

#include "latent/formulas.cuh"

template <typename Formula>
__global__ void weigh_formulas(PASS_PARAMETERS) {
  const Index place = global_thread_index();
  if (place >= layout.n_work_rows) return;
  const Span& span = spans[find_span<&Span::first_work>(spans, n_spans, place)];
  const Row row = FIRST_ROW_OF(span).after(place - span.first_work);
  const Design<Formula::kPredictors> design(row, term);
  for (Index k = 0; k < term.n_classes; ++k) {
    double total = 0;
    for (Index j = 0; j < term.n_columns; ++j) {
      const Index unit = k * term.n_columns + j;
      const Observation<Formula> seen(row, layout, term, j);
      if (!seen.is_seen) continue;
      const double rise = design.rise(row.unit(term, unit)) + seen.offset;
      total += formula_of<Formula>(row, term, unit).value(seen.x, rise, seen.trials);
    }
    add_log_density(row, term, k, total);
  }
}
