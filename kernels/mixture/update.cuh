// The M-step for one component, in float64: its new weight, mean, covariance and factors.
//
// A team does it: a warp if Threads is 32, and else the whole block, however large.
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

// Up to this many components, each thread sums over them sooner than a team could share the work.
constexpr int kFewComponents = 12;

template <int Threads>
struct Update {
  Mixture old, proposed;
  const double* sums;       // (K, 1 + M)
  const double* variances;  // (D,) if reg_covar is relative to them, else null
  double reg_covar;
  bool whitened = true;  // else the moments are those of x - mean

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
    const bool few = old.n_components <= kFewComponents;
    double total = 0;
    for (int c = few ? 0 : rank(); c < old.n_components; c += few ? 1 : size()) total += count(c);
    if (!few) total = team_reduce<Threads>(total, Sum());
    const double share = 1 / count(k), share_of_all = 1 / total;
    move_mean(k, share);
    if (means_only) return;

    const int n = old.tied() && k > 0 ? 0 : old.n_dims;
    Report own = {0, 0, 0};
    if (n > 0) {
      own = old.diagonal ? new_variances(k, share, expanded)
                         : new_covariance(k, old.tied() ? share_of_all : share);
    }
    // Logarithms are slow, so the weight's is taken beside those of the whitener's diagonal.
    for (int i = rank(); i <= n; i += size()) {
      const double value = log(i == n ? count(k) * share_of_all
                                      : proposed.whitener(k)[old.diagonal ? i : i * n + i]);
      if (i == n) proposed.log_weight(k) = value;
      own.log_peak += i == n ? -0.5 * kLog2Pi * n : value;
    }
    own = {team_reduce<Threads>(own.log_peak, Sum()), team_any<Threads>(own.cancels),
           team_any<Threads>(own.amplifies)};
    if (rank() == 0) *report = own;
  }

  __device__ void move_mean(Index k, double share) const {
    const int n = old.n_dims;
    const double* factor = old.factor(k);
    for (int i = rank(); i < n; i += size()) {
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
      for (int j = rank(); j < n; j += size()) average += own_variance(j);
      average = team_reduce<Threads>(average, Sum()) / n;
    }
    Report report = {0, 0, 0};
    for (int j = rank(); j < n; j += size()) {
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
      const double sum = !old.tied() ? central(k, i, j, share) : over_all([&](Index c) {
        return count(c) < kEmptyCount ? 0 : central(c, i, j, 1 / count(c));
      });
      factor[at] = sum * share;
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
    for (int i = rank(); i < n; i += size()) {
      const double summed =
          old.tied() ? over_all([&](Index c) { return second(c, i, i); }) : second(k, i, i);
      const double shrinkage = square(lower[i * n + i] * whitener[i * n + i]);
      double amplified = 0;  // the square of twice the growth
#pragma unroll 8
      for (int j = 0; j < n; ++j) amplified += square(whitener[i * n + j]) * covariance[j * n + j];
      report.cancels |= !empty && summed * share * shrinkage > kTrustedGrowth;
      report.amplifies |= amplified > square(2 * kTrustedGrowth);
    }
    return report;
  }

  // Shares out the entries of a matrix from row `first` on, and ends with a barrier.
  template <typename Visit>
  __device__ void for_entries(Visit visit, unsigned first = 0) const {
    const unsigned n = old.n_dims;
#pragma unroll 2
    for (unsigned start = first * n; start < n * n; start += size()) {
      const unsigned at = start + rank();
      if (at < n * n) visit(int(at), int(at / n), int(at % n));
    }
    team_sync<Threads>();
  }

  template <typename Term>
  __device__ double over_all(Term term) const {
    double sum = 0;
#pragma unroll 2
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
    for (int i = rank(); i < n; i += size()) {
      const double pivot = work[i * n + i];
      const bool positive = pivot > 8 * Limits<double>::kEpsilon * covariance[i * n + i];
      whitener[i * n + i] = positive ? rsqrt(pivot) : not_a_number<double>();
    }
    team_sync<Threads>();
    for_entries([&](int at, int i, int c) {
      if (c > i) return;
      const double multiplier = work[at], mirrored = work[c * n + i];
      if (c < i) whitener[at] = multiplier * whitener[i * n + i];
      if (c < i) whitener[c * n + i] = work[c * n + i] = 0;
      work[at] = mirrored * whitener[c * n + c];
    });
  }
};
