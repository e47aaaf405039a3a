// Computes what a unit's rows share, once.
//
// Launch: a thread for each unit of each point.

#include "latent/formulas.cuh"

template <typename Formula>
__global__ void prepare_formulas(const double* points, double* prepared, Index n_points,
                                 Layout layout, Term term) {
  const Index n_units = term.n_classes * term.n_columns, i = global_thread_index();
  if (i >= n_points * n_units) return;
  const Index point = i / n_units, unit = i % n_units;
  double* own = prepared + point * layout.n_prepared + term.first_prepared;
  reinterpret_cast<Formula*>(own + unit * term.unit_prepared)
      ->prepare(points + point * layout.point_size + term.first_value + unit * term.unit_size);
}
