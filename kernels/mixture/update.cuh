// The M-step for one component, in float64: its new weight, mean, covariance and factors.
//
// A team does it: a warp if Threads is 32, and else the whole block, however large.
// Reference: mixture._reference.maximisation.

#pragma once

#include "common/block.cuh"
#include "mixture/records.cuh"

// What `conclude` needs to know of a new covariance.
struct Report {
  double log_peak;       // the log density at the mean
  double cancellation;   // by how much errors in the moments grew; infinite if it is singular
  double amplification;  // by how much whitening with it will magnify errors in a row
};

template <int Threads>
struct Update {
  Mixture old, proposed;
  const double* sums;       // (K, 1 + M)
  const double* variances;  // (D,) if reg_covar is relative to them, else null
  double reg_covar;

  __device__ static int rank() { return threadIdx.x % Threads; }
  __device__ static int size() { return Threads == kWarpSize ? Threads : blockDim.x; }

  __device__ const double* moments(Index k) const { return sums + k * old.sums_width() + 1; }
  __device__ double count(Index k) const { return moments(k)[0]; }
  __device__ double floor_of(int j) const { return reg_covar * (variances ? variances[j] : 1); }

  __device__ double first(Index k, int i) const {
    return moments(k)[old.diagonal ? 1 + i : triangle_index(i + 1, 0)];
  }

  __device__ double second(Index k, int i, int j) const {
    return moments(k)[old.diagonal ? 1 + old.n_dims + i : triangle_index(i + 1, j + 1)];
  }

  // The sum of products about the mean, given 1 / count. A variance lost in rounding is zero.
  __device__ double central(Index k, int i, int j, double share) const {
    const double sum = second(k, i, j) - first(k, i) * share * first(k, j);
    return i == j && sum < kLostVariance * second(k, i, i) ? 0 : sum;
  }

  // Writes component k of `proposed`, all but its offset. Component 0 writes a tied covariance.
  __device__ void operator()(Index k, Report* report, bool means_only, bool expanded) const {
    double total = 0;
    for (Index c = rank(); c < old.n_components; c += size()) total += count(c);
    total = team_reduce<Threads>(total, Sum());
    move_mean(k);
    if (means_only || (old.tied() && k > 0)) {
      if (rank() == 0) proposed.log_weight(k) = log(count(k) / total);
      return;
    }
    Report own = old.diagonal ? new_variances(k, expanded) : new_covariance(k, total);
    own.log_peak = team_reduce<Threads>(own.log_peak, Sum()) - 0.5 * kLog2Pi * old.n_dims;
    own.cancellation = team_reduce<Threads>(own.cancellation, Max());
    own.amplification = team_reduce<Threads>(own.amplification, Max());
    if (!isfinite(own.log_peak)) own.cancellation = infinity<double>();
    if (rank() > 0) return;
    proposed.log_weight(k) = log(count(k) / total);
    *report = own;
  }

  __device__ void move_mean(Index k) const {
    const int n = old.n_dims;
    const double* factor = old.factor(k);
    for (int i = rank(); i < n; i += size()) {
      double shift = 0;
      if (old.diagonal) {
        shift = factor[i] * first(k, i);
      } else {
#pragma unroll 4
        for (int j = 0; j < n; ++j) shift += factor[i * n + j] * first(k, j);
      }
      proposed.mean(k)[i] = old.mean(k)[i] + (count(k) < kEmptyCount ? 0 : shift / count(k));
    }
  }

  // This and new_covariance return each thread's part of the report.
  __device__ Report new_variances(Index k, bool expanded) const {
    const int n = old.n_dims;
    const bool empty = count(k) < kEmptyCount;
    const double share = 1 / count(k);
    const auto own_variance = [&](int j) {
      return central(k, j, j, share) * share * old.covariance(k)[j] + floor_of(j);
    };
    double average = 0;
    if (old.pooled) {
      for (int j = rank(); j < n; j += size()) average += own_variance(j) / n;
      average = team_reduce<Threads>(average, Sum());
    }
    Report report = {0, 0, 0};
    for (int j = rank(); j < n; j += size()) {
      const double variance = empty ? old.covariance(k)[j] : old.pooled ? average : own_variance(j);
      const double whitener = rsqrt(variance);
      proposed.covariance(k)[j] = variance;
      proposed.factor(k)[j] = variance * whitener;
      proposed.whitener(k)[j] = whitener;
      report.log_peak += log(whitener);
      // Expanded moments were summed about the centre, with a quarter of the usual rounding.
      const double summed =
          expanded
              ? (square(proposed.mean(k)[j] - old.centre()[j]) + 1 / square(old.scale()[j])) / 4
              : second(k, j, j) * share * old.covariance(k)[j];
      if (!empty) report.cancellation = max(report.cancellation, summed * square(whitener));
    }
    return report;
  }

  __device__ Report new_covariance(Index k, double total) const {
    const int n = old.n_dims;
    const Index last = old.tied() ? old.n_components : k + 1;
    const bool empty = !old.tied() && count(k) < kEmptyCount;
    const double share = 1 / (old.tied() ? total : count(k));
    double *covariance = proposed.covariance(k), *factor = proposed.factor(k);
    double* whitener = proposed.whitener(k);

    // The covariance of y, then L times that, then that times L^T.
    for (int at = rank(); at < n * n; at += size()) {
      const int i = max(at / n, at % n), j = min(at / n, at % n);
      double sum = 0;
#pragma unroll 1
      for (Index c = k; c < last; ++c) {
        const double inverse = old.tied() ? 1 / count(c) : share;
        if (!(count(c) < kEmptyCount)) sum += central(c, i, j, inverse);
      }
      factor[at] = sum * share;
    }
    team_sync<Threads>();
    const double* lower = old.factor(k);
    for (int at = rank(); at < n * n; at += size()) {
      const int i = at / n, j = at % n;
      double entry = 0;
#pragma unroll 8
      for (int c = 0; c < n; ++c) entry += lower[i * n + c] * factor[c * n + j];
      whitener[j * n + i] = entry;
    }
    team_sync<Threads>();
    for (int at = rank(); at < n * n; at += size()) {
      const int i = at / n, j = at % n;
      if (j < i) continue;
      double entry = i == j ? floor_of(i) : 0;
#pragma unroll 8
      for (int c = 0; c < n; ++c) entry += lower[i * n + c] * whitener[c * n + j];
      if (empty) entry = old.covariance(k)[at];
      factor[at] = covariance[at] = covariance[j * n + i] = entry;
    }
    factor_and_invert(covariance, factor, whitener);

    Report report = {0, 0, 0};
    for (int i = rank(); i < n; i += size()) {
      double summed = 0, amplified = 0;
#pragma unroll 1
      for (Index c = k; c < last; ++c) summed += second(c, i, i);
#pragma unroll 4
      for (int j = 0; j < n; ++j) amplified += square(whitener[i * n + j]) * covariance[j * n + j];
      const double shrinkage = square(lower[i * n + i] * whitener[i * n + i]);
      report.log_peak += log(whitener[i * n + i]);
      if (!empty) report.cancellation = max(report.cancellation, summed * share * shrinkage);
      report.amplification = max(report.amplification, sqrt(amplified) / 2);
    }
    return report;
  }

  // `work` holds the covariance's upper triangle, and ends as its Cholesky factor L. Eliminating a
  // column leaves room for that column of the inverse, so one barrier a column gives both. A pivot
  // that is lost in rounding makes its row of the whitener NaN.
  __device__ void factor_and_invert(const double* covariance, double* work,
                                    double* whitener) const {
    const int n = old.n_dims;
    team_sync<Threads>();
#pragma unroll 1
    for (int j = 0; j < n - 1; ++j) {
      const double* pivot_row = work + j * n;
      const double inverse = 1 / pivot_row[j];
      for (int at = (j + 1) * n + rank(); at < n * n; at += size()) {
        const int i = at / n, c = at % n;
        if (c > j && c < i) continue;
        const double multiple = pivot_row[i] * inverse;
        work[at] = c == j ? -multiple : work[at] - multiple * pivot_row[c];
      }
      team_sync<Threads>();
    }
    for (int at = rank(); at < n * n; at += size()) {
      const int i = at / n, c = at % n;
      const double pivot = work[i * n + i];
      const bool positive = pivot > 8 * Limits<double>::kEpsilon * covariance[i * n + i];
      const double root = positive ? rsqrt(pivot) : not_a_number<double>();
      whitener[at] = c > i ? 0 : c == i ? root : work[at] * root;
    }
    team_sync<Threads>();
    for (int at = rank(); at < n * n; at += size()) {
      const int i = at / n, c = at % n;
      if (c < i) continue;
      work[c * n + i] = work[at] * whitener[i * n + i];
      if (c > i) work[at] = 0;
    }
  }
};
