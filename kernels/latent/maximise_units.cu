// The M-step of a formula or a choice. It works in place on the points and on the sums.
//
// Launch: a thread for each unit of each run. Reference: _reference.maximisation.

#include "gpustats._latent.records:STEEPEST_FALL"
#include "latent/units.cuh"

__device__ double log_ratio(double rise) { return log1p(max(rise, kSteepestFall - 1)); }

__global__ void maximise_units(double* points, double* sums, Index n_runs, Index point_size,
                               Index n_sums, Term term) {
  const Index n_units = term.n_classes * term.n_columns, i = global_thread_index();
  if (i >= n_runs * n_units) return;
  double* unit =
      points + i / n_units * point_size + term.first_value + i % n_units * term.unit_size;
  double* own = sums + i / n_units * n_sums + term.first_sum + i % n_units * term.unit_sums;
  if (term.solver == Solver::kCounts) {
    for (int c = 0; c < term.width; ++c) own[c] = unit[term.width + c] > 0 ? max(own[c], 0.0) : 0;
    return set_probabilities(unit, own, term.width);
  }

  const Quadratic found(own, term);
  if (found.is_still(unit)) return;
  const int n = found.n;
  const double last_slope = found.step(n - 1);
  double explained = 0;
  const auto whole_amount = [&](int a) {
    const double amount = found.moves(a) ? found.step(a) / found.pivot(a) : 0;
    if (a < n - 1) explained += found.step(a) * amount;
    return amount;
  };
  found.factorise();
  const double share = found.solve(whole_amount, true);

  double& last = found.step(n - 1);
  if (term.solver == Solver::kRate) {
    last = log_ratio(last);
  } else if (term.solver == Solver::kShare) {
    last = log_ratio(last / (1 + exp(unit[0]))) - log_ratio(-last / (1 + exp(-unit[0])));
  } else if (term.solver != Solver::kNewton && found.pivot(n - 1) > 0) {
    last = log_ratio((last_slope - explained) / found.count);
    last /= term.solver == Solver::kMean ? 1 : 2;
  }
  const double scale = term.solver == Solver::kNewton ? share : 1;
  for (int a = 0; a < n; ++a) unit[a] += scale * found.step(a);
}
