// Factorises each unit's covariance, and tabulates the heights of its density.
//
// Launch: a block for each unit of each point. Reference: _reference.elliptical.

#include "latent/ellipses.cuh"

// A function of the degrees of freedom, with two derivatives by their logarithm.
struct Height {
  double value = 0, slope = 0, bend = 0;

  // Adds times * log(1 + top / bottom), where `bottom` is `half` plus a constant.
  __device__ void add_log(double times, double top, double bottom, double half) {
    const double share = top / (bottom + top), stretch = half / bottom;
    value += times * log1p(top / bottom);
    slope -= times * share * stretch;
    bend -= times * share * stretch * (1 - stretch * (2 - share));
  }
};

// A standard t's log density at its centre in d dimensions, less a standard normal's.
__device__ Height excess_height(double half, int d) {
  constexpr int kShift = 16;
  constexpr double kSeries[] = {-1. / 8, 1. / 192, -1. / 640, 17. / 14336, -31. / 18432};
  Height found;
  if (d % 2) {
    for (int i = 0; i < kShift; ++i) {
      found.add_log(0.5, 1, half + i, half);
      found.add_log(-1, 0.5, half + i, half);
    }
    const double far = half + kShift, stretch = half / far;
    double scale = 1 / far;
#pragma unroll
    for (int i = 0; i < 5; ++i, scale /= far * far) {
      const double own = kSeries[i] * scale, slope = -(2 * i + 1) * stretch * own;
      found.value += own;
      found.slope += slope;
      found.bend += slope * (1 - (2 * i + 2) * stretch);
    }
  }
  for (int fewer = d - 2; fewer >= 0; fewer -= 2) found.add_log(1, 0.5 * fewer, half, half);
  return found;
}

__global__ void prepare_ellipses(const double* points, double* prepared, Layout layout, Term term) {
  const Index point = blockIdx.x / term.n_classes, k = blockIdx.x % term.n_classes;
  const int n = term.width;
  const Prepared places(n);
  const double* unit = points + point * layout.point_size + term.first_value + k * term.unit_size;
  double* own = prepared + point * layout.n_prepared + term.first_prepared + k * term.unit_prepared;
  double* factor = own + places.precision;  // until that takes its place

  for (int i = threadIdx.x; i < n * n; i += blockDim.x) {
    factor[i] = unit[(1 + term.n_predictors) * n + i];
  }
  block_cholesky(factor, n);
  block_invert_lower(factor, own, n);

  const double df = exp(unit[term.first_centre - 1]);
  for (int d = threadIdx.x; d <= n; d += blockDim.x) {
    const Height found = term.is_heavy ? excess_height(df / 2, d) : Height();
    double* peak = own + places.peaks + 3 * d;
    peak[0] = found.value - d * kLog2Pi / 2, peak[1] = found.slope, peak[2] = found.bend;
  }
  if (warp_index() == 0) {
    double log_root = 0;
    for (int d = lane_index(); d < n; d += kWarpSize) log_root += log(factor[d * n + d]);
    log_root = warp_reduce(log_root, Sum());
    if (lane_index() == 0) own[places.log_root] = log_root, own[places.df] = df;
  }
  __syncthreads();
  for (int place = threadIdx.x; place < n * n; place += blockDim.x) {
    const int i = place / n, j = place % n;
    double entry = 0;
    for (int d = max(i, j); d < n; ++d) entry += own[d * n + i] * own[d * n + j];
    own[places.precision + place] = entry;
  }
}
