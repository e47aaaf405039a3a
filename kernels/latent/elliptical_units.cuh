// The units of an elliptical term in one run, with their sums. _latent.records.Term lays them out.

#pragma once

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

struct EllipticalUnits {
  const Term& term;
  double *point, *sums;
  int n = term.width, rows = 1 + term.n_predictors, size = rows + n;

  __device__ double* coefficients(Index k) const {
    return point + term.first_value + k * term.unit_size;
  }
  __device__ double& covariance(Index k, int i, int j) const {
    return coefficients(k)[(rows + i) * n + j];
  }
  __device__ double& log_df(Index k) const { return coefficients(k)[term.first_centre - 1]; }
  __device__ double* products(Index k) const { return sums + term.first_sum + k * term.unit_sums; }
  __device__ double count(Index k) const { return products(k)[size * size]; }
  __device__ bool is_used(Index k) const { return count(k) > kLeastCount; }

  // Of a used unit's rows, from the lower triangle of the products' corner and the floors.
  __device__ double spread(Index k, int i, int j) const {
    const double floor = i == j ? coefficients(k)[term.unit_size - n + i] : 0;
    return products(k)[(rows + max(i, j)) * size + rows + min(i, j)] / count(k) + floor;
  }

  // The slope by the log df, and the pivot that divides it. That is 0 if the df does not move.
  __device__ double df_pull(Index k) const { return products(k)[size * size + 2]; }
  __device__ double df_pivot(Index k) const {
    const double* rest = products(k) + size * size;
    const double pivot = usable_pivot(rest[1], rest[1], rest[3]);
    return is_used(k) && pivot > 0 && !is_flat(df_pull(k), pivot, count(k)) ? pivot : 0;
  }

  __device__ void move_df(Index k, double step) const {
    log_df(k) += max(min(step, kLongestStep), -kLongestStep);
  }

  // The weight of the rows that class k's covariance is fitted to.
  __device__ double pooled_count(Index k) const {
    if (term.pooling != Pooling::kTied) return count(k);
    double total = 0;
    for (Index other = 0; other < term.n_classes; ++other) total += count(other);
    return total;
  }

  // What the covariance type makes of the classes' own matrices, `entry(k, i, j)`.
  template <typename Entry>
  __device__ double pooled(Index k, int i, int j, Entry entry) const {
    double found = 0;
    if (term.pooling == Pooling::kTied) {
      const double total = pooled_count(k);
      for (Index other = 0; other < term.n_classes; ++other) {
        if (is_used(other)) found += count(other) / total * entry(other, i, j);
      }
    } else if (term.pooling == Pooling::kSpherical) {
      for (int d = 0; i == j && d < n; ++d) found += entry(k, d, d) / n;
    } else if (term.pooling == Pooling::kFull || i == j) {
      found = entry(k, i, j);
    }
    return found;
  }
};
