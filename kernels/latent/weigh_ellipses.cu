// Writes each class's log density, and for a t its squared distance.
//
// Launch: a thread for each row of the work table. Reference: _reference.elliptical.

#include "latent/ellipses.cuh"

template <int D>
__device__ double squared_distance(const double* whitener, const double (&residuals)[D]) {
  double distance = 0;
#pragma unroll
  for (int i = 0; i < D; ++i) {
    double whitened = 0;
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      const int place = i * D + j;
      whitened += load_vector<2>(whitener + place / 2 * 2)[place % 2] * residuals[j];
    }
    distance += square(whitened);
  }
  return distance;
}

template <int D, int P, bool IsHeavy, bool MayLack>
__global__ void weigh_ellipses(PASS_PARAMETERS) {
  constexpr Prepared kPlaces(D);
  const Index place = global_thread_index();
  if (place >= layout.n_work_rows) return;
  const Span& span = spans[find_span<&Span::first_work>(spans, n_spans, place)];
  const Row row = FIRST_ROW_OF(span).after(place - span.first_work);
  const Design<P> design(row, term);
  double x[D];
  const int n_seen = load_row(row, x);
  FewGaps<D> gaps(x);

  for (Index k = 0; k < term.n_classes; ++k) {
    const double *unit = row.unit(term, k), *own = row.derived(term, k);
    double residuals[D], distance, log_root;
#pragma unroll
    for (int d = 0; d < D; ++d) residuals[d] = residual(x, design, unit, d);
    if (MayLack && !gaps.suffices(layout)) {
      Incomplete<D> rest;
#pragma unroll
      for (int d = 0; d < D; ++d) rest.whitened[d] = residuals[d];
      rest.factorise(row, layout, unit + (1 + P) * D);
      distance = rest.distance, log_root = rest.log_root;
    } else {
      log_root = own[kPlaces.log_root];
      if (MayLack && gaps.count) log_root += gaps.fill(own + kPlaces.precision, x, residuals);
      distance = squared_distance(own, residuals);
    }
    const double df = own[kPlaces.df];
    const double fall = IsHeavy ? (df + n_seen) * log1p(distance / df) : distance;
    row.work[1 + k] = own[kPlaces.peaks + 3 * n_seen] - log_root - fall / 2;
    if (IsHeavy) row.work[layout.first_distance + k] = distance;
  }
}
