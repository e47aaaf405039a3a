// The M-step in float64: each component's new weight, mean, covariance and factors.
//
// Launch: a block per component of each member. Reference: mixture._reference.update.

#include "common/block.cuh"
#include "gaussian/whitening.cuh"

// One component's moments, divided by its count.
struct MeanMoments {
  const double* sums;

  __device__ double first(Index i) const { return sums[triangle_index(i + 1, Index(0))] / sums[0]; }

  __device__ double second(Index i, Index j) const {
    return sums[triangle_index(max(i, j) + 1, min(i, j) + 1)] / sums[0];
  }
};

// covariance = L C L^T + reg_covar I, with C the covariance of y. `product` is scratch for L C.
// The whole block calls this.
__device__ void implied_covariance(MeanMoments moments, const double* lower, double reg_covar,
                                   Index n, double* product, double* covariance) {
  for (Index at = threadIdx.x; at < n * n; at += blockDim.x) {
    const Index i = at / n, j = at % n;
    covariance[at] = moments.second(i, j) - moments.first(i) * moments.first(j);
  }
  __syncthreads();
  for (Index at = threadIdx.x; at < n * n; at += blockDim.x) {
    const Index i = at / n, j = at % n;
    double entry = 0;
    for (Index k = 0; k <= i; ++k) entry += lower[i * n + k] * covariance[k * n + j];
    product[at] = entry;
  }
  __syncthreads();
  for (Index at = threadIdx.x; at < n * n; at += blockDim.x) {
    const Index i = max(at / n, at % n), j = min(at / n, at % n);
    double entry = 0;
    for (Index k = 0; k <= j; ++k) entry += product[i * n + k] * lower[j * n + k];
    covariance[at] = entry + (i == j ? reg_covar : 0);
  }
}

// How much larger rounding errors have become in row i of the new factor.
__device__ double error_growth(MeanMoments moments, const double* old_covariance,
                               const double* old_whitener, const double* factor, Index n, Index i) {
  double amplified = 0;
  for (Index j = 0; j <= i; ++j) {
    amplified += square(old_whitener[i * n + j]) * old_covariance[j * n + j];
  }
  const double pivot = square(factor[i * n + i] * old_whitener[i * n + i]);
  return max(moments.second(i, i) / pivot, sqrt(amplified) / 2);
}

__global__ void __launch_bounds__(256)
    update(const double* __restrict__ sums,           // (members, K, 1 + M)
           const unsigned char* __restrict__ active,  // (members,) or null
                                                      // The fields of Components, before and after.
           const double* __restrict__ old_log_weights, const double* __restrict__ old_means,
           const double* __restrict__ old_covariances, const double* __restrict__ old_factors,
           const double* __restrict__ old_whiteners, double* log_weights, double* means,
           double* covariances, double* factors, double* whiteners, double* offsets,
           double* report,  // (members, K, 2)
           Index n, Index n_components, double reg_covar, double empty_count) {
  const Index own = blockIdx.x, width = 1 + moment_count(n), matrix = own * n * n;
  const MeanMoments moments = {sums + own * width + 1};
  const bool moves = !active || active[own / n_components];
  const bool empty = !moves || moments.sums[0] < empty_count;
  const double* lower = old_factors + matrix;
  double *covariance = covariances + matrix, *factor = factors + matrix;

  double total = 0;
  for (Index k = threadIdx.x; k < n_components; k += blockDim.x) {
    total += sums[(own - own % n_components + k) * width + 1];
  }
  total = block_reduce(total, Sum());

  for (Index i = threadIdx.x; i < n; i += blockDim.x) {
    double shift = 0;
    for (Index j = 0; j <= i && !empty; ++j) shift += lower[i * n + j] * moments.first(j);
    means[own * n + i] = old_means[own * n + i] + shift;
  }
  if (!empty) implied_covariance(moments, lower, reg_covar, n, whiteners + matrix, covariance);
  for (Index at = threadIdx.x; at < n * n; at += blockDim.x) {
    if (empty) covariance[at] = old_covariances[matrix + at];
    factor[at] = covariance[at];
  }
  block_cholesky(factor, n);
  block_invert_lower(factor, whiteners + matrix, n);

  double log_peak = 0, growth = 0;
  for (Index i = threadIdx.x; i < n; i += blockDim.x) {
    log_peak -= log(factor[i * n + i]) + 0.5 * kLog2Pi;
    growth = max(growth, error_growth(moments, old_covariances + matrix, old_whiteners + matrix,
                                      factor, n, i));
  }
  log_peak = block_reduce(log_peak, Sum());
  growth = block_reduce(growth, Max());
  if (threadIdx.x > 0) return;
  const double log_weight = moves ? log(moments.sums[0] / total) : old_log_weights[own];
  log_weights[own] = log_weight;
  offsets[own] = log_weight + log_peak;
  report[2 * own] = sums[own * width];
  report[2 * own + 1] = empty ? 0 : isfinite(log_peak) ? growth : not_a_number<double>();
}
