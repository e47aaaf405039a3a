// Replaces a mixture's log densities by what the mode asks for, times the row's weight, and
// writes the row's log-likelihood. The term is the weights'.
//
// Launch: a thread for each row of the work table. Reference: _reference.expectation.

#include "latent/choices.cuh"

struct Mode {
  enum {
#include "gpustats._latent.records:Mode"
  };
};

template <int P>
__global__ void classify(PASS_PARAMETERS, const Index* labels, Index mode) {
  const Index place = global_thread_index();
  if (place >= layout.n_work_rows) return;
  const Span& span = spans[find_span<&Span::first_work>(spans, n_spans, place)];
  const Row row = FIRST_ROW_OF(span).after(place - span.first_work);
  const Cells<double> classes = row.work.from(1);
  const Logits<P> logits{{row, term}};
  const double *unit = row.unit(term, 0), weight = row.weight();
  const int n_classes = layout.n_classes;

  double largest = -infinity<double>();
  int best = -1;
#pragma unroll 4
  for (int k = 0; k < n_classes; ++k) {
    const double joint = classes[k] + logits(unit, k);
    best = joint > largest ? k : isnan(joint) ? -1 : best;
    largest = joint > largest || isnan(joint) ? joint : largest;
  }
  if (mode == Mode::kSoft) {
    const double shift = isfinite(largest) ? largest : 0;
    double total = 0;
#pragma unroll 4
    for (int k = 0; k < n_classes; ++k) {
      total += classes[k] = exp(classes[k] + logits(unit, k) - shift);
    }
    const double scale = weight / total;
#pragma unroll 4
    for (int k = 0; k < n_classes; ++k) classes[k] = weight == 0 ? 0 : classes[k] * scale;
    largest = shift + log(total);
  } else if (mode == Mode::kBest) {
    classes[0] = best;
  } else {
    best = labels[span.first_label + place - span.first_work];
    largest = classes[best] + logits(unit, best);
    for (int k = 0; k < n_classes; ++k) classes[k] = k == best ? weight : 0;
  }
  row.work[0] = weight == 0 ? 0 : weight * (largest - logits.log_total(unit, n_classes));
}
