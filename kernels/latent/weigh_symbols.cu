// Adds the log probabilities of categorical columns to each class's log density.
//
// Launch: a thread for each row of the work table. Reference: _reference.terms.Symbols.

#include "latent/choices.cuh"

template <int P>
__global__ void weigh_symbols(PASS_PARAMETERS) {
  const Index place = global_thread_index();
  if (place >= layout.n_work_rows) return;
  const Span& span = spans[find_span<&Span::first_work>(spans, n_spans, place)];
  const Row row = FIRST_ROW_OF(span).after(place - span.first_work);
  const Logits<P> logits{{row, term}};
  for (Index k = 0; k < term.n_classes; ++k) {
    double total = 0;
    for (Index j = 0; j < term.n_columns; ++j) {
      const double symbol = row.data[term.first_column + j];
      const double* unit = row.unit(term, k * term.n_columns + j);
      if (symbol >= 0 && symbol < term.width && symbol == floor(symbol)) {
        total += logits(unit, int(symbol)) - logits.log_total(unit, term.width);
      } else if (!isnan(symbol)) {
        total -= infinity<double>();
      }
    }
    add_log_density(row, term, k, total);
  }
}
