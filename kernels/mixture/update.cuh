// The M-step for one component, in float64: its new weight, mean, covariance and factors.
//
// A block does it, whatever its size.
// Reference: mixture._reference.maximisation.

#pragma once

#include "common/block.cuh"
#include "mixture/records.cuh"

// What `conclude` needs to know of a new covariance.
struct Report {
  double log_peak;  // the log density at the mean; not finite if the covariance is singular
  int cancels;      // whether errors in the moments grew by more than float32 can afford
  int amplifies;    // whether whitening with it will so magnify the errors in a row
};

struct Update {
  Mixture old, proposed;
  const double* sums;       // (K, 1 + M)
  const double* variances;  // (D,) if reg_covar is relative to them, else null
  double reg_covar;
  bool whitened;  // else the moments are those of x - mean

  __device__ const double* moments(Index k) const { return sums + k * old.sums_width() + 1; }
  __device__ double count(Index k) const { return moments(k)[0]; }
  __device__ double floor_of(int j) const { return reg_covar * (variances ? variances[j] : 1); }

  __device__ double first(Index k, int i) const {
    return moments(k)[old.diagonal ? 1 + i : triangle_index(i + 1, 0)];
  }

  __device__ double second(Index k, int i, int j) const {
    return moments(k)[old.diagonal ? 1 + old.n_dims + i : triangle_index(i + 1, j + 1)];
  }

  // The sum of products about the mean, given 1 / count.
  __device__ double central(Index k, int i, int j, double share) const {
    return about_mean(second(k, i, j), first(k, i) * share * first(k, j), i == j);
  }

  // That of all the components, any of which may hold the second moments of others.
  __device__ double pooled(int i, int j) const {
    const double of_means = over_all([&](Index c) {
      return count(c) < kEmptyCount ? 0 : first(c, i) * ordinary_reciprocal(count(c)) * first(c, j);
    });
    return about_mean(over_all([&](Index c) { return second(c, i, j); }), of_means, i == j);
  }

  // Writes component k of `proposed`, all but its offset. Component 0 writes a tied covariance.
  __device__ void operator()(Index k, Report* report, bool expanded) const {
    double total = 0;
    for (Index c = threadIdx.x; c < old.n_components; c += blockDim.x) total += count(c);
    total = block_reduce(total, Sum());
    const double share = 1 / count(k);
    move_mean(k, share);
    if (threadIdx.x == 0) proposed.log_weight(k) = log(count(k) / total);
    if (old.tied() && k > 0) return;

    Report own = old.diagonal ? new_variances(k, share, expanded)
                              : new_covariance(k, old.tied() ? 1 / total : share);
    for (Index i = threadIdx.x; i < old.n_dims; i += blockDim.x) {
      own.log_peak +=
          log(proposed.whitener(k)[old.diagonal ? i : i * old.n_dims + i]) - 0.5 * kLog2Pi;
    }
    own = {block_reduce(own.log_peak, Sum()), __syncthreads_or(own.cancels),
           __syncthreads_or(own.amplifies)};
    if (threadIdx.x == 0) *report = own;
  }

  __device__ void move_mean(Index k, double share) const {
    const int n = old.n_dims;
    const double* factor = old.factor(k);
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
      double shift = 0;
      if (old.diagonal) {
        shift = factor[i] * first(k, i);
      } else if (!whitened) {
        shift = first(k, i);
      } else {
#pragma unroll 8
        for (int j = 0; j < n; ++j) shift += factor[i * n + j] * first(k, j);
      }
      proposed.mean(k)[i] = old.mean(k)[i] + (count(k) < kEmptyCount ? 0 : shift * share);
    }
  }

  // This and new_covariance return each thread's flags for the report.
  __device__ Report new_variances(Index k, double share, bool expanded) const {
    const int n = old.n_dims;
    const bool empty = count(k) < kEmptyCount;
    const auto own_variance = [&](int j) {
      return central(k, j, j, share) * share * old.covariance(k)[j] + floor_of(j);
    };
    double average = 0;
    if (old.pooled) {
      for (int j = threadIdx.x; j < n; j += blockDim.x) average += own_variance(j);
      average = block_reduce(average, Sum()) / n;
    }
    Report report = {0, 0, 0};
    for (int j = threadIdx.x; j < n; j += blockDim.x) {
      const double variance = empty ? old.covariance(k)[j] : old.pooled ? average : own_variance(j);
      const double whitener = rsqrt(variance);
      proposed.covariance(k)[j] = variance;
      proposed.factor(k)[j] = variance * whitener;
      proposed.whitener(k)[j] = whitener;
      // Expanded moments were summed about the centre, but in short runs that round less.
      const double summed =
          expanded
              ? (square(proposed.mean(k)[j] - old.centre()[j]) + 1 / square(old.scale()[j])) / 4
              : second(k, j, j) * share * old.covariance(k)[j];
      report.cancels |= !empty && summed > kTrustedGrowth * variance;
    }
    return report;
  }

  __device__ Report new_covariance(Index k, double share) const {
    const int n = old.n_dims;
    const bool empty = !old.tied() && count(k) < kEmptyCount;
    double *covariance = proposed.covariance(k), *factor = proposed.factor(k);
    double* whitener = proposed.whitener(k);
    const double* lower = old.factor(k);

    const auto times_lower = [&](int i, const double* column) {
      double sum = 0;
#pragma unroll 8
      for (int c = 0; c < n; ++c) sum += lower[i * n + c] * column[c * n];
      return sum;
    };

    // The covariance of y, then L times that, then that times L^T.
    for_entries([&](int at, int row, int column) {
      const int i = max(row, column), j = min(row, column);
      factor[at] = (old.tied() ? pooled(i, j) : central(k, i, j, share)) * share;
    });
    if (whitened) {
      for_entries([&](int at, int i, int j) { whitener[j * n + i] = times_lower(i, factor + j); });
    }
    for_entries([&](int at, int i, int j) {
      if (j < i) return;
      double entry =
          (whitened ? times_lower(i, whitener + j) : factor[at]) + (i == j ? floor_of(i) : 0);
      if (empty) entry = old.covariance(k)[at];
      factor[at] = covariance[at] = covariance[j * n + i] = entry;
    });
    factor_and_invert(covariance, factor, whitener);

    Report report = {0, 0, 0};
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
      const double summed =
          old.tied() ? over_all([&](Index c) { return second(c, i, i); }) : second(k, i, i);
      const double shrinkage = square(lower[i * n + i] * whitener[i * n + i]);
      report.cancels |= !empty && summed * share * shrinkage > kTrustedGrowth;
      report.amplifies |= proposed.amplifies(k, i);
    }
    return report;
  }

  // Shares out the entries of a matrix from row `first` on, and ends with a barrier.
  template <typename Visit>
  __device__ void for_entries(Visit visit, unsigned first = 0) const {
    const unsigned n = old.n_dims;
    for (unsigned at = first * n + threadIdx.x; at < n * n; at += blockDim.x) {
      visit(int(at), int(at / n), int(at % n));
    }
    __syncthreads();
  }

  template <typename Term>
  __device__ double over_all(Term term) const {
    double sum = 0;
#pragma unroll 4
    for (Index c = 0; c < old.n_components; ++c) sum += term(c);
    return sum;
  }

  // `work` holds the covariance's upper triangle, and ends as its Cholesky factor L. Eliminating a
  // column leaves room for that column of the inverse, so one barrier a column gives both. A pivot
  // that is lost in rounding makes its row of the whitener NaN.
  __device__ void factor_and_invert(const double* covariance, double* work,
                                    double* whitener) const {
    const int n = old.n_dims;
#pragma unroll 1
    for (int j = 0; j < n - 1; ++j) {
      const double* pivot_row = work + j * n;
      const double inverse = 1 / pivot_row[j];
      const auto eliminate = [&](int at, int i, int c) {
        if (c > j && c < i) return;
        const double multiple = pivot_row[i] * inverse;
        work[at] = c == j ? -multiple : work[at] - multiple * pivot_row[c];
      };
      for_entries(eliminate, j + 1);
    }
    for (int i = threadIdx.x; i < n; i += blockDim.x) {
      const double pivot = work[i * n + i];
      whitener[i * n + i] =
          is_pivot(pivot, covariance[i * n + i]) ? rsqrt(pivot) : not_a_number<double>();
    }
    __syncthreads();
    for_entries([&](int at, int i, int c) {
      if (c > i) return;
      const double multiplier = work[at], mirrored = work[c * n + i];
      if (c < i) whitener[at] = multiplier * whitener[i * n + i];
      if (c < i) whitener[c * n + i] = work[c * n + i] = 0;
      work[at] = mirrored * whitener[c * n + c];
    });
  }
};
