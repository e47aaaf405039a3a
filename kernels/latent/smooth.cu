// Filters each segment from its border, and writes its log-likelihood at its first row. If it
// `GoesBack`, it then replaces the log densities by the states' probabilities, and leaves what
// choices.cuh needs for the moves'. The log-likelihoods and the marks must be zero beforehand.
//
// Launch: a thread for each segment, in blocks of one warp. Reference: _reference.chains.

#include "latent/chain.cuh"

// Each takes the filtered probabilities of the row before, and this row's smoothed ones. It leaves
// the ratios in place of the first, and the row before's smoothed probabilities in place of the
// second.

template <int S, int P>
__device__ __noinline__ void back_in_logs(Matrix<S, P> matrix, States<S>& before,
                                          States<S>& smoothed) {
  States<S> logs = before;
  predict_in_logs(matrix, logs);
#pragma unroll 1
  for (int j = 0; j < S; ++j) {
    logs[j] = smoothed[j] == 0 ? -infinity<double>() : log(smoothed[j]) - logs[j];
  }
#pragma unroll 1
  for (int i = 0; i < S; ++i) {
    const double earlier = log_of_filtered(before[i]);
    smoothed[i] = 0;
    matrix.for_each_move(
        i, [&](int j, double move) { smoothed[i] += exp(earlier + log(move) + logs[j]); });
    before[i] = logs[i] > -log(kLeastShare) ? -logs[i] : exp(logs[i]);
  }
}

template <int S, int P>
__device__ void back(const Moves<S, P>& moves, States<S>& before, States<S>& smoothed) {
  States<S> ratios = {};
  moves.predict(before, ratios);
  bool is_plain = true;
  for_each_state<S>([&](int j) { is_plain &= ratios[j] > kLeastShare; });
  if (!is_plain) {
    States<S> first = before, second = smoothed;  // Only these copies need an address.
    back_in_logs(moves.matrix, first, second);
    before = first, smoothed = second;
    return;
  }
  for_each_state<S>([&](int j) { ratios[j] = smoothed[j] / ratios[j]; });
  for_each_state<S>([&](int i) {
    double total = 0;
    moves.for_each_move(i, [&](int j, double move) { total += move * ratios[j]; });
    smoothed[i] = max(before[i], 0.0) * total;
    before[i] = ratios[i];
  });
}

template <int S, int P, bool GoesBack>
__global__ void __launch_bounds__(kWarpSize)
    smooth(PASS_PARAMETERS, const double* __restrict__ borders, Index n_segments) {
  using Predictors = Window<P == kConstant ? 0 : P>;
  __shared__ double staged[1 + GoesBack][Window<S>::kSize], staged_predictors[Predictors::kSize];
  const Window<S> classes{staged[0]}, others{staged[GoesBack]};
  const Predictors predictors{staged_predictors};
  const Index number = global_thread_index();
  const Segment segment = SEGMENT_OF(number, true);
  const Chain<S, P> chain(segment.first, term);
  const double *border = borders + number * 2 * S,
               weight = segment.n_steps ? segment.first.weight() : 0;
  const auto moves_into = [&](const Row& row, int t) {
    return Moves<S, P>(chain.at(predictors.at(row.data.from(term.first_predictor), t)));
  };

  Filter<S, P> filter = {};
  if (segment.n_steps && segment.start) {
    for_each_state<S>([&](int j) { filter.filtered[j] = border[j]; });
    normalise(filter.filtered);
  }
  for (int from = 0; from < segment.longest; from += kWindowSteps) {
    const Row row = segment.first.after(from);
    const int n_steps = segment.steps_from(from);
    classes.load(row.work.from(1), n_steps);
    predictors.load(row.data.from(term.first_predictor), n_steps);
    finish_loads();
#pragma unroll 1
    for (int t = 0; t < n_steps; ++t) {
      const Densities<S> densities(classes.at(row.work.from(1), t));
      if (GoesBack) {
        const Cells<double> before = others.at(row.work.from(before_column(S)), t);
        for_each_state<S>([&](int j) { before[j] = weight == 0 ? 0 : filter.filtered[j]; });
      }
      if (segment.start + from + t == 0) {
        filter.open(chain, densities);
      } else {
        filter.advance(moves_into(row, t), densities);
      }
    }
    if (GoesBack) others.store(row.work.from(before_column(S)), n_steps);
  }
  if (weight != 0) segment.first.work[0] = weight * filter.log_likelihood();
  if (!GoesBack) return;

  States<S> smoothed = {};
  if (weight != 0) {
    const bool goes_on = segment.start + segment.n_steps < segment.n_rows;
    for_each_state<S>([&](int j) {
      smoothed[j] = log_of_filtered(filter.filtered[j]) + (goes_on ? border[S + j] : 0);
    });
    const bool is_possible = isfinite(normalise(smoothed));
    for_each_state<S>(
        [&](int j) { smoothed[j] = is_possible ? max(smoothed[j], 0.0) : not_a_number<double>(); });
    if (segment.start == 0) segment.first.work[opening_column(S)] = 1;
  }
  const int last = (ceil_div(segment.longest, kWindowSteps) - 1) * kWindowSteps;
  for (int from = last; from >= 0; from -= kWindowSteps) {
    const Row row = segment.first.after(from);
    const int n_steps = segment.steps_from(from);
    others.load(row.work.from(before_column(S)), n_steps);
    if (from != last) predictors.load(row.data.from(term.first_predictor), n_steps);
    finish_loads();
#pragma unroll 1
    for (int t = n_steps - 1; t >= 0; --t) {
      const Cells<double> filtered = others.at(row.work.from(before_column(S)), t);
      const Cells<double> ratios = others.at(row.work.from(ratio_column(S)), t);
      States<S> own;
      for_each_state<S>([&](int j) {
        classes.at(row.work.from(1), t)[j] = weight * smoothed[j];
        own[j] = filtered[j];
      });
      if (weight != 0 && segment.start + from + t > 0) back(moves_into(row, t), own, smoothed);
      for_each_state<S>(
          [&](int j) { ratios[j] = own[j] < 0 ? own[j] - log(weight) : own[j] * weight; });
    }
    classes.store(row.work.from(1), n_steps);
    others.store(row.work.from(ratio_column(S)), n_steps);
  }
}
