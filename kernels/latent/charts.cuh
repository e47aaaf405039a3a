// Local coordinates about a point, for each form of term. Reference: _latent.charts.
//
// `find_step` writes EM's direction and the information in each coordinate, and leaves the sums
// factorised. `go` needs them so, and moves the point in place. The whole block calls them, and
// they end with a barrier. A unit's coordinates lie together, which is not the reference's order.

#pragma once

#include "fitting/coordinates.cuh"
#include "gpustats._latent.charts:NUDGE"
#include "latent/eigenmodel.cuh"
#include "latent/units.cuh"

// A direction with that pivot is measured in the deviations of one row.
__device__ inline double whitened(double pull, double pivot, double count) {
  return pull / (sqrt(pivot) * sqrt(count));
}

__device__ inline double amount_of(double move, double pivot, double information) {
  return information > 0 ? move * sqrt(information) / sqrt(pivot) : 0;
}

// For a formula or a choice. A thread takes each unit.
struct UnitChart {
  const Term& term;
  double *point, *sums;

  __device__ void find_step(const double* next, double* direction, double* information) const {
    each([&](double* unit, double* own, Index first) {
      const int n = term.unit_directions;
      if (term.solver == Solver::kCounts) {
        const double total = max(sum_of(0, n, [&](Index c) { return own[c]; }), 0.0);
        for (int c = 0; c < n; ++c) {
          direction[first + c] = rate_direction(unit[n + c], next[unit - point + n + c]);
          information[first + c] = total * unit[n + c];
        }
        return;
      }
      const Quadratic found(own, term);
      found.factorise();
      for (int a = 0; a < n; ++a) {
        const bool moves = found.moves(a) && !found.is_still(unit);
        direction[first + a] = moves ? whitened(found.step(a), found.pivot(a), found.count) : 0;
        information[first + a] = moves ? found.count : 0;
      }
    });
  }

  __device__ void go(const double* move, const double* information) const {
    each([&](double* unit, double* own, Index first) {
      const int n = term.unit_directions;
      if (term.solver == Solver::kCounts) {
        for (int c = 0; c < n; ++c) unit[n + c] *= square(1 + move[first + c] / 2);
        return set_probabilities(unit, unit + n, n);
      }
      const Quadratic found(own, term);
      const auto amount = [&](int a) {
        return amount_of(move[first + a], found.pivot(a), information[first + a]);
      };
      const double share = found.solve(amount, false);
      for (int a = 0; a < n; ++a) unit[a] += share * found.step(a);
    });
  }

 private:
  template <typename Visit>
  __device__ void each(Visit visit) const {
    for_entries(term.n_classes * term.n_columns, 1, [&](Index u, Index) {
      visit(point + term.first_value + u * term.unit_size,
            sums + term.first_sum + u * term.unit_sums,
            term.first_direction + u * term.unit_directions);
    });
  }
};

// A unit's coordinates are its coefficients', its covariance's and its df's, less those held.
template <bool Constrained>
struct EllipticalChart : EllipticalUnits {
  double* scratch;  // (2, classes, n, n), and an Eigenmodel's if the covariances are `Constrained`

  __device__ void find_step(double* direction, double* information) const {
    find_roots();
    if (!(term.held & Held::kLocation)) {
      factorise_design();
      for_entries(term.n_classes, rows, [&](Index k, int a) {
        const bool moves = is_used(k) && at(k, a, a) > 0;
        double* own = direction + of_coefficient(k, a);
        for (int d = 0; d < n; ++d) {
          own[d] = moves ? whitened(at(k, rows + d, a), at(k, a, a), count(k)) : 0;
          information[of_coefficient(k, a) + d] = moves ? count(k) : 0;
        }
        whiten(k, own, 1);
      });
    }
    if (!(term.held & Held::kCovariance)) {
      const auto rise = [&](Index k, int i, int j) {
        return is_used(k) ? spread(k, i, j) - covariance(k, i, j) : 0;
      };
      if constexpr (Constrained) {
        const double* found = eigenmodel().likeliest(
            [&](Index k, int i, int j) { return covariance(k, i, j) + kNudge * rise(k, i, j); });
        for_matrices([&](Index k, int i, int j) {
          work(k, i, j) = (found[(k * n + i) * n + j] - covariance(k, i, j)) / kNudge;
        });
      } else {
        for_matrices([&](Index k, int i, int j) { work(k, i, j) = pooled(k, i, j, rise); });
      }
      for_entries(term.n_classes, n, [&](Index k, int j) { whiten(k, &work(k, 0, j), n); });
      for_entries(term.n_classes, n, [&](Index k, int i) {
        whiten(k, &work(k, i, 0), 1);
        for (int j = 0; j <= i; ++j) {
          direction[of_covariance(k, i, j)] = work(k, i, j);
          information[of_covariance(k, i, j)] = count(k) / (1 + (i == j));
        }
      });
    }
    if (term.held & Held::kDf) return;
    for_entries(term.n_classes, 1, [&](Index k, Index) {
      const double pivot = df_pivot(k);
      direction[of_df(k)] = pivot > 0 ? whitened(df_pull(k), pivot, count(k)) : 0;
      information[of_df(k)] = pivot > 0 ? count(k) : 0;
    });
  }

  __device__ void go(const double* move, const double* information) const {
    find_roots();
    if (!(term.held & Held::kLocation)) move_coefficients(move, information);
    if (!(term.held & Held::kCovariance)) move_covariances(move);
    if (term.held & Held::kDf) return;
    for_entries(term.n_classes, 1, [&](Index k, Index) {
      move_df(k, amount_of(move[of_df(k)], df_pivot(k), information[of_df(k)]));
    });
  }

 private:
  __device__ double& at(Index k, int a, int b) const { return products(k)[a * size + b]; }
  __device__ double& root(Index k, int i, int j) const { return scratch[(k * n + i) * n + j]; }
  __device__ double& work(Index k, int i, int j) const { return root(term.n_classes + k, i, j); }
  __device__ Eigenmodel eigenmodel() const { return {*this, &work(term.n_classes, 0, 0)}; }

  __device__ Index of_coefficient(Index k, int a) const {
    return term.first_direction + k * term.unit_directions + a * n;
  }
  __device__ Index of_covariance(Index k, int i, int j) const {
    return of_coefficient(k, term.held & Held::kLocation ? 0 : rows) + i * (i + 1) / 2 + j;
  }
  __device__ Index of_df(Index k) const { return of_coefficient(k + 1, 0) - 1; }

  template <typename Visit>
  __device__ void for_matrices(Visit visit) const {
    for_entries(term.n_classes * n, n, [&](unsigned row, int j) { visit(row / n, row % n, j); });
  }

  // The lower triangles of the covariances' Cholesky factors, a column of all at a time.
  __device__ void find_roots() const {
#pragma unroll 1
    for (int j = 0; j < n; ++j) {
      for_entries(term.n_classes, n - j, [&](Index k, int below) {
        const auto rest = [&](int i) {
          const auto explained = [&](Index c) { return root(k, i, c) * root(k, j, c); };
          return covariance(k, i, j) - sum_of(0, j, explained);
        };
        root(k, j + below, j) = rest(j + below) / sqrt(rest(j));
      });
    }
  }

  // Divides a vector by the root, in place.
  __device__ void whiten(Index k, double* vector, int stride) const {
#pragma unroll 1
    for (int i = 0; i < n; ++i) {
      const double known =
          sum_of(0, i, [&](Index c) { return root(k, i, c) * vector[c * stride]; });
      vector[i * stride] = (vector[i * stride] - known) / root(k, i, i);
    }
  }

  // Makes the design's columns of the products independent. Their pivots are on the diagonal, and
  // the residuals' rows become the pulls.
  __device__ void factorise_design() const {
#pragma unroll 1
    for (int a = 0; a < rows; ++a) {
      for_entries(term.n_classes, size - a, [&](Index k, int below) {
        double& entry = at(k, a + below, a);
        const auto explained = [&](Index c) { return at(k, a + below, c) * multiplier(k, a, c); };
        const double rest = entry - sum_of(0, a, explained);
        entry = below ? rest : usable_pivot(rest, entry, 0);
      });
    }
  }

  __device__ double multiplier(Index k, int a, int b) const {
    return at(k, b, b) == 0 ? 0 : at(k, a, b) / at(k, b, b);
  }

  // The steps take the place of the pulls.
  __device__ void move_coefficients(const double* move, const double* information) const {
    for_entries(term.n_classes, n, [&](Index k, int d) {
      double* steps = &at(k, rows + d, 0);
#pragma unroll 1
      for (int a = rows - 1; a >= 0; --a) {
        const Index first = of_coefficient(k, a);
        const double shift =
            sum_of(0, d + 1, [&](Index c) { return root(k, d, c) * move[first + c]; });
        steps[a] = amount_of(shift, at(k, a, a), information[first]) -
                   sum_of(a + 1, rows, [&](Index b) { return multiplier(k, b, a) * steps[b]; });
        coefficients(k)[a * n + d] += steps[a];
      }
    });
  }

  // A root is multiplied by a triangle, whose diagonal holds the exponentials of half the moves.
  __device__ void move_covariances(const double* move) const {
    for_matrices([&](Index k, int i, int j) {
      if (j > i) return;
      const auto part = [&](Index c) { return root(k, i, c) * move[of_covariance(k, c, j)]; };
      work(k, i, j) =
          root(k, i, j) * exp(move[of_covariance(k, j, j)] / 2) + sum_of(j + 1, i + 1, part);
    });
    for_matrices([&](Index k, int i, int j) {
      root(k, i, j) =
          sum_of(0, min(i, j) + 1, [&](Index c) { return work(k, i, c) * work(k, j, c); });
    });
    const auto moved = [&](Index k, int i, int j) { return root(k, i, j); };
    if constexpr (Constrained) {
      const double* found = eigenmodel().likeliest(moved);
      for_matrices(
          [&](Index k, int i, int j) { covariance(k, i, j) = found[(k * n + i) * n + j]; });
    } else {
      for_matrices([&](Index k, int i, int j) { covariance(k, i, j) = pooled(k, i, j, moved); });
    }
  }
};
