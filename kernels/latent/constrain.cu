// The M-step of the covariances under one of mclust's constraints. It follows maximise_ellipses,
// which leaves the residuals' scatter in the sums.
//
// Launch: a block for each run. Reference: _reference.maximisation.

#include "latent/eigenmodel.cuh"

__global__ void __launch_bounds__(256)
    constrain(double* points, double* sums, Index point_size, Index n_sums, Term term,
              double* scratch,  // (runs, n_scratch)
              Index n_scratch) {
  const EllipticalUnits own = {term, points + blockIdx.x * point_size, sums + blockIdx.x * n_sums};
  const Eigenmodel model(own, scratch + blockIdx.x * n_scratch);
  const double* found = model.likeliest([&](Index k, int i, int j) {
    return own.is_used(k) ? own.spread(k, i, j) : own.covariance(k, i, j);
  });
  const unsigned n = own.n;
  for_entries(term.n_classes * n, n, [&](unsigned row, unsigned j) {
    own.covariance(row / n, row % n, j) = found[row * n + j];
  });
}
