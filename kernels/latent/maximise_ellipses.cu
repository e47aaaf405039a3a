// The M-step of the multivariate normal and t. It works in place on the points and on the sums, and
// leaves the covariances of mclust's rarer models to `constrain`.
//
// Launch: a block for each run, whose warps take its classes. Reference: _reference.maximisation.

#include "gpustats._latent.records:ROUNDING"
#include "latent/elliptical_units.cuh"

// Eliminates the design's rows from the (size, size) products, which leaves the residuals' scatter
// in the lower triangle of their corner. Adds the regression's coefficients to the unit's.
__device__ void regress(double* products, int rows, int size, double* coefficients) {
  const auto at = [&](int a, int b) -> double& { return products[a * size + b]; };
  for (int a = 0; a < rows; ++a) {
    double diagonal = at(a, a);
    for (int b = 0; b < a; ++b) diagonal += at(b, b) == 0 ? 0 : at(a, b) * (at(a, b) / at(b, b));
    const double pivot = usable_pivot(at(a, a), diagonal, 0);
    __syncwarp();
    if (lane_index() == 0) at(a, a) = pivot;
    for (int i = lane_index(); pivot != 0 && i < size * size; i += kWarpSize) {
      const int b = i / size, c = i % size;
      const double kept = b == c && b >= rows ? kRounding : 0;
      if (a < c && c <= b) at(b, c) -= at(b, a) * (at(c, a) / pivot) * (1 - kept);
    }
    __syncwarp();
  }
  for (int d = rows + lane_index(); d < size; d += kWarpSize) {
    for (int a = rows - 1; a >= 0; --a) {
      for (int b = a + 1; b < rows; ++b) at(d, a) -= at(b, a) * at(d, b);
      at(d, a) = at(a, a) == 0 ? 0 : at(d, a) / at(a, a);
      coefficients[a * (size - rows) + d - rows] += at(d, a);
    }
  }
}

__global__ void __launch_bounds__(1024)
    maximise_ellipses(double* points, double* sums, Index point_size, Index n_sums, Term term) {
  const EllipticalUnits own = {term, points + blockIdx.x * point_size, sums + blockIdx.x * n_sums};
  for (Index k = warp_index(); k < term.n_classes; k += warp_count()) {
    if (!own.is_used(k)) continue;
    if (!(term.held & Held::kLocation)) {
      regress(own.products(k), own.rows, own.size, own.coefficients(k));
    }
    if (!(term.held & Held::kDf) && lane_index() == 0 && own.df_pivot(k) > 0) {
      own.move_df(k, own.df_pull(k) / own.df_pivot(k));
    }
  }
  __syncthreads();
  if (term.held & Held::kCovariance || term.pooling == Pooling::kEigenmodel) return;
  const int n = own.n;
  const auto spread = [&](Index k, int i, int j) { return own.spread(k, i, j); };
  for (Index place = threadIdx.x; place < term.n_classes * n * n; place += blockDim.x) {
    const Index k = place / (n * n);
    const int i = place / n % n, j = place % n;
    if (own.pooled_count(k) > kLeastCount) own.covariance(k, i, j) = own.pooled(k, i, j, spread);
  }
}
