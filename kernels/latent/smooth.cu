// Filters each segment from its border, and writes its log-likelihood at its first row. If it
// `GoesBack`, it then replaces the log densities by the states' probabilities, and leaves what
// choices.cuh needs for the moves'. The log-likelihoods and the marks must be zero beforehand.
//
// Launch: a thread for each segment. Reference: _reference.chains.

#include "latent/chain.cuh"

template <int S>
struct Earlier {
  States<S> smoothed, ratios;
};

template <int S, int P>
__device__ __noinline__ Earlier<S> back_in_logs(Row row, const Term& term, States<S> filtered,
                                                States<S> smoothed) {
  const Moves<S, P> moves(row, term);
  States<S> logs = moves.log_predicted(filtered);
  Earlier<S> found = {};
#pragma unroll 1
  for (int j = 0; j < S; ++j) {
    logs[j] = smoothed[j] == 0 ? -infinity<double>() : log(smoothed[j]) - logs[j];
    found.ratios[j] = logs[j] > -log(kLeastShare) ? -logs[j] : exp(logs[j]);
  }
#pragma unroll 1
  for (int i = 0; i < S; ++i) {
    const States<S> own = moves.compute(i);
    const double before = log_of_filtered(filtered[i]);
#pragma unroll 1
    for (int j = 0; j < S; ++j) found.smoothed[i] += exp(before + log(own[j]) + logs[j]);
  }
  return found;
}

// From the row before's filtered probabilities, and this row's smoothed ones.
template <int S, int P>
__device__ Earlier<S> back(const Row& row, const Term& term, const States<S>& filtered,
                           const States<S>& smoothed) {
  const Moves<S, P> moves(row, term);
  const States<S> predicted = moves.predicted(filtered);
  bool is_plain = true;
  for_each_state<S>([&](int j) { is_plain &= predicted[j] > kLeastShare; });
  if (!is_plain) return back_in_logs<S, P>(row, term, filtered, smoothed);
  Earlier<S> found;
  for_each_state<S>([&](int j) { found.ratios[j] = smoothed[j] / predicted[j]; });
  for_each_state<S>([&](int i) {
    const States<S> own = moves.from(i);
    double total = 0;
    for_each_state<S>([&](int j) { total += own[j] * found.ratios[j]; });
    found.smoothed[i] = max(filtered[i], 0.0) * total;
  });
  return found;
}

template <int S, int P, bool GoesBack>
__global__ void smooth(PASS_PARAMETERS, const double* __restrict__ borders, Index n_segments) {
  const Index segment = global_thread_index();
  if (segment >= n_segments) return;
  const Part part(spans, n_spans, segment);
  const Span& span = spans[part.span];
  if (span.n_rows == 0) return;
  const Row start = FIRST_ROW_OF(span);
  const double *border = borders + segment * 2 * S, weight = start.weight();

  Filter<S, P> filter;
  States<S> entry = {};
  if (part.start) {
    for_each_state<S>([&](int j) { entry[j] = border[j]; });
    filter.filtered = entry = normalised<S>(entry).shares;
  }
  for (Index t = part.start; t < part.stop; ++t) {
    const Row row = start.after(t);
    if (t == 0) {
      filter.open(row, term);
    } else {
      filter.advance(row, term, Moves<S, P>(row, term), Densities<S>(row));
    }
    if (GoesBack) {
      for_each_state<S>([&](int j) { row.work[filtered_column(S) + j] = filter.filtered[j]; });
    }
  }
  start.after(part.start).work[0] = weight == 0 ? 0 : weight * filter.log_likelihood();
  if (!GoesBack) return;

  States<S> smoothed;
  for_each_state<S>([&](int j) {
    smoothed[j] =
        log_of_filtered(filter.filtered[j]) + (part.stop < span.n_rows ? border[S + j] : 0);
  });
  const Normalised<S> last = normalised<S>(smoothed);
  for_each_state<S>([&](int j) {
    smoothed[j] = isfinite(last.log_total) ? max(last.shares[j], 0.0) : not_a_number<double>();
  });
  for (Index t = part.stop - 1; t >= part.start; --t) {
    const Row row = start.after(t);
    for_each_state<S>([&](int j) { row.work[1 + j] = weight == 0 ? 0 : weight * smoothed[j]; });
    if (t == 0 || weight == 0) {  // The mark also keeps a sequence of no weight from the moves.
      row.work[opening_column(S)] = 1;
      continue;
    }
    States<S> before = entry;
    if (t > part.start) {
      for_each_state<S>([&](int j) { before[j] = row.after(-1).work[filtered_column(S) + j]; });
    }
    const Earlier<S> found = back<S, P>(row, term, before, smoothed);
    for_each_state<S>([&](int j) {
      const double own = found.ratios[j];
      row.work[ratio_column(S) + j] = own < 0 ? own - log(weight) : own * weight;
    });
    smoothed = found.smoothed;
  }
}
