// Adds the sums of a prior's imaginary rows to those of one term, in place.
//
// Launch: a thread for each of the term's sums in each run. Reference: _latent.priors.add.

#include "latent/units.cuh"

__global__ void add_prior(const double* __restrict__ points, double* __restrict__ sums,
                          Index n_runs, Index point_size, Index n_sums, Term term,
                          const double* __restrict__ constants,        // (n_sums,)
                          const double* __restrict__ means,            // (classes, width)
                          const double* __restrict__ means_weights) {  // (classes,)
  const Index n_own = term.n_classes * term.n_columns * term.unit_sums, i = global_thread_index();
  if (i >= n_runs * n_own) return;
  const Index run = i / n_own, number = i % n_own / term.unit_sums, place = i % term.unit_sums;
  const Index first = term.first_sum + number * term.unit_sums;
  const double* unit = points + run * point_size + term.first_value + number * term.unit_size;
  double added = constants[first + place];
  if (term.form == Form::kElliptical) {
    const Index rows = 1 + term.n_predictors, size = rows + term.width;
    const auto entry = [&](Index a) {
      return a < rows ? a == 0 : means[number * term.width + a - rows] - unit[a - rows];
    };
    if (place < size * size) {
      added += means_weights[number] * entry(place / size) * entry(place % size);
    }
  } else if (term.solver == Solver::kRate && place < 2) {
    const double expected = constants[first + term.unit_sums - 2] * exp(unit[0]);
    added += place == 0 ? expected : -expected;
  }
  sums[run * n_sums + first + place] += added;
}
