// The M-step of the multivariate normal and t, under the four usual covariance types. It works in
// place on the points and on the sums.
//
// Launch: a block for each run, whose warps take its classes. Reference: _reference.maximisation.

#include "gpustats._latent.records:ROUNDING"
#include "latent/newton.cuh"

struct Held {
  enum {
#include "gpustats._latent.records:Held"
  };
};

struct Pooling {
  enum {
#include "gpustats._latent.records:Pooling"
  };
};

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

__device__ void step_degrees(double& log_df, const double* rest) {
  const double pivot = usable_pivot(rest[1], rest[1], rest[3]);
  if (!(pivot > 0) || is_flat(rest[2], pivot, rest[0])) return;
  log_df += max(min(rest[2] / pivot, kLongestStep), -kLongestStep);
}

__global__ void __launch_bounds__(1024)
    maximise_ellipses(double* points, double* sums, Index point_size, Index n_sums, Term term) {
  const int n = term.width, rows = 1 + term.n_predictors, size = rows + n;
  const auto unit_of = [&](Index k) {
    return points + blockIdx.x * point_size + term.first_value + k * term.unit_size;
  };
  const auto sums_of = [&](Index k) {
    return sums + blockIdx.x * n_sums + term.first_sum + k * term.unit_sums;
  };
  const auto count_of = [&](Index k) { return sums_of(k)[size * size]; };
  const auto scatter_of = [&](Index k, int i, int j) {
    const double floor = i == j ? unit_of(k)[term.unit_size - n + i] : 0;
    return sums_of(k)[(rows + max(i, j)) * size + rows + min(i, j)] + count_of(k) * floor;
  };

  for (Index k = warp_index(); k < term.n_classes; k += warp_count()) {
    if (!(count_of(k) > kLeastCount)) continue;
    if (!(term.held & Held::kLocation)) regress(sums_of(k), rows, size, unit_of(k));
    if (!(term.held & Held::kDf) && lane_index() == 0) {
      step_degrees(unit_of(k)[term.first_centre - 1], sums_of(k) + size * size);
    }
  }
  __syncthreads();
  if (term.held & Held::kCovariance) return;
  for (Index place = threadIdx.x; place < term.n_classes * n * n; place += blockDim.x) {
    const Index k = place / (n * n);
    const int i = place / n % n, j = place % n;
    double scatter = 0, count = count_of(k);
    if (term.pooling == Pooling::kTied) {
      count = 0;
      for (Index other = 0; other < term.n_classes; ++other) {
        scatter += scatter_of(other, i, j), count += count_of(other);
      }
    } else if (term.pooling == Pooling::kSpherical) {
      for (int d = 0; i == j && d < n; ++d) scatter += scatter_of(k, d, d) / n;
    } else if (term.pooling == Pooling::kFull || i == j) {
      scatter = scatter_of(k, i, j);
    }
    if (count > kLeastCount) unit_of(k)[(rows + i) * n + j] = scatter / count;
  }
}
