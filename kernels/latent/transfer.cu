// transfers[s, i, j] = log p(the rows of segment s, and state j at its last | state i before it).
// A sequence's first segment has the same for every i. A sequence of one segment needs none.
//
// Launch: a thread for each segment and each R of its S rows, in blocks of one warp.
// Reference: _reference.chains.

#include "latent/chain.cuh"

template <int S, int P, int R>
__global__ void __launch_bounds__(kWarpSize)
    transfer(PASS_PARAMETERS, double* __restrict__ transfers, Index n_segments) {
  using Predictors = Window<P == kConstant ? 0 : P>;
  __shared__ double staged_logs[Window<S>::kSize], staged_predictors[Predictors::kSize];
  const Window<S> logs{staged_logs};
  const Predictors predictors{staged_predictors};
  const Index number = global_thread_index() / (S / R);
  const int first = global_thread_index() % (S / R) * R;
  const Segment segment = SEGMENT_OF(number, span.n_rows > span.part_rows);
  const Chain<S, P> chain(segment.first, term);

  Filter<S, P> filters[R];
  for_each_state<R>([&](int r) {
    for_each_state<S>(
        [&](int j) { filters[r].filtered[j] = j == first + r ? 1 : -infinity<double>(); });
  });
  for (int from = 0; from < segment.longest; from += kWindowSteps) {
    const Row row = segment.first.after(from);
    const int n_steps = segment.steps_from(from);
    logs.load(row.work.from(1), n_steps);
    predictors.load(row.data.from(term.first_predictor), n_steps);
    finish_loads();
#pragma unroll 1
    for (int t = 0; t < n_steps; ++t) {
      const Densities<S> densities(logs.at(row.work.from(1), t));
      if (segment.start + from + t == 0) {
        for_each_state<R>([&](int r) { filters[r].open(chain, densities); });
        continue;
      }
      const Moves<S, P> moves(chain.at(predictors.at(row.data.from(term.first_predictor), t)));
      for_each_state<R>([&](int r) { filters[r].advance(moves, densities); });
    }
  }
  if (segment.n_steps == 0) return;
  for_each_state<R>([&](int r) {
    double* own = transfers + (number * S + first + r) * S;
    const double total = filters[r].log_likelihood();
    for_each_state<S>([&](int j) { own[j] = total + log_of_filtered(filters[r].filtered[j]); });
  });
}
