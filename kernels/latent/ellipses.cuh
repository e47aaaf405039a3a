// The multivariate normal and t at one row. Reference: _reference.elliptical.

#pragma once

#include "common/linalg.cuh"
#include "latent/pass.cuh"

// Where a unit's prepared numbers are. The whitener, which inverts the Cholesky factor, is first.
struct Prepared {
  int precision, peaks, log_root, df;

  __device__ constexpr explicit Prepared(int n_dims)
      : precision(ceil_div(n_dims * n_dims, 2) * 2),
        peaks(2 *
              precision),  // (1 + D, 3): by the entries seen, with two derivatives by the log df
        log_root(peaks + 3 * (1 + n_dims)),
        df(log_root + 1) {}
};

// Returns how many of its entries are not missing.
template <int D>
__device__ int load_row(const Row& row, double (&x)[D]) {
  int n_seen = 0;
#pragma unroll
  for (int d = 0; d < D; ++d) n_seen += !isnan(x[d] = row.data[d]);
  return n_seen;
}

template <int D, int P>
__device__ double residual(const double (&x)[D], const Design<P>& design, const double* unit,
                           int d) {
  return x[d] - unit[d] - design.rise(unit + d, D);
}

// A row with no noise and only a few gaps, which costs little more than a whole one. Given the
// rest, the missing entries have the precision matrix's block as their own.
template <int D>
struct FewGaps {
  static constexpr int kMost = D < 4 ? D : 4;
  int count = 0, places[kMost] = {};
  double covariance[kMost][kMost];

  __device__ explicit FewGaps(const double (&x)[D]) {
#pragma unroll
    for (int d = 0; d < D; ++d) {
#pragma unroll
      for (int i = 0; i < kMost; ++i) places[i] = i == count ? d : places[i];
      count += isnan(x[d]);
    }
  }

  __device__ bool suffices(const Layout& layout) const { return count <= kMost && !layout.n_noise; }

  // Gives the missing residuals their conditional means. Returns what that adds to `log_root`.
  __device__ double fill(const double* precision, const double (&x)[D], double (&residuals)[D]) {
    double pulls[kMost] = {}, log_root = 0;
#pragma unroll
    for (int d = 0; d < D; ++d) residuals[d] = isnan(x[d]) ? 0 : residuals[d];
    each([&](int i) {
      const double* own = precision + places[i] * D;
#pragma unroll
      for (int d = 0; d < D; ++d) pulls[i] -= own[d] * residuals[d];
      each([&](int j) { covariance[i][j] = own[places[j]]; });
    });
    each([&](int k) {  // Gauss and Jordan's inversion, in place.
      const double scale = 1 / covariance[k][k];
      log_root += log(covariance[k][k]) / 2;
      covariance[k][k] = 1;
      each([&](int j) { covariance[k][j] *= scale; });
      each([&](int i) {
        if (i == k) return;
        const double amount = covariance[i][k];
        covariance[i][k] = 0;
        each([&](int j) { covariance[i][j] -= amount * covariance[k][j]; });
      });
    });
    each([&](int i) {
      double mean = 0;
      each([&](int j) { mean += covariance[i][j] * pulls[j]; });
#pragma unroll
      for (int d = 0; d < D; ++d) residuals[d] = d == places[i] ? mean : residuals[d];
    });
    return log_root;
  }

  template <typename Visit>
  __device__ __forceinline__ void each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      if (i < count) visit(i);
    }
  }
};

// Any other row with gaps or noise. A missing entry is made independent, with variance 1 and value
// 0.
template <int D>
struct Incomplete {
  double factor[D * (D + 1) / 2], whitened[D], log_root = 0, distance = 0;
  Uint64 seen = 0;

  __device__ bool has(int d) const { return seen >> d & 1; }

  // `whitened` holds the residuals beforehand.
  __device__ void factorise(const Row& row, const Layout& layout, const double* covariance) {
    const Cells<const double> noise = row.data.from(layout.first_noise);
    for (int i = 0; i < D; ++i) seen |= Uint64(!isnan(row.data[i])) << i;
#pragma unroll(D <= 4 ? D : 1)
    for (int i = 0; i < D; ++i) {
      double* own = factor + triangle_index(i, 0);
      for (int j = 0; j <= i; ++j) {
        double entry = i == j;
        if (has(i) && has(j)) {
          entry = covariance[i * D + j];
          if (layout.n_noise > D) entry += noise[i * D + j];
          if (layout.n_noise == D && i == j) entry += noise[i];
        }
        for (int k = 0; k < j; ++k) entry -= own[k] * factor[triangle_index(j, k)];
        // The diagonal holds reciprocals.
        own[j] = i == j ? 1 / sqrt(entry) : entry * factor[triangle_index(j, j)];
      }
      log_root -= log(own[i]);
    }
    whiten(whitened);
    for (int i = 0; i < D; ++i) distance += square(whitened[i]);
  }

  __device__ void whiten(double (&vector)[D]) const {
#pragma unroll(D <= 4 ? D : 1)
    for (int i = 0; i < D; ++i) {
      double entry = has(i) ? vector[i] : 0;
      for (int k = 0; k < i; ++k) entry -= factor[triangle_index(i, k)] * vector[k];
      vector[i] = entry * factor[triangle_index(i, i)];
    }
  }

  // After `whiten`, this leaves the vector times the inverse of the whole matrix.
  __device__ void solve(double (&vector)[D]) const {
#pragma unroll(D <= 4 ? D : 1)
    for (int i = D - 1; i >= 0; --i) {
      vector[i] *= factor[triangle_index(i, i)];
      for (int k = 0; k < i; ++k) vector[k] -= factor[triangle_index(i, k)] * vector[i];
    }
  }
};
