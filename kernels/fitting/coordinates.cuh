// Local coordinates about rows of probabilities, and about Gaussians.
//
// `find_step` writes EM's direction from the origin to `next`, and the information in each
// coordinate. `go` writes the parameters at `move`. The whole block calls them, and they end with a
// barrier. Reference: _fitting.coordinates.

#pragma once

#include "common/block.cuh"

template <typename Term>
__device__ double sum_of(Index first, Index stop, Term term) {
  double total = 0;
#pragma unroll 1
  for (Index c = first; c < stop; ++c) total += term(c);
  return total;
}

// Shares out the entries (row, column) of a table among the block, and ends with a barrier.
template <typename Visit>
__device__ void for_entries(unsigned n_rows, unsigned n_columns, Visit visit) {
#pragma unroll 1
  for (unsigned at = threadIdx.x; at < n_rows * n_columns; at += blockDim.x) {
    visit(at / n_columns, at % n_columns);
  }
  __syncthreads();
}

// Probabilities and rates move by their square roots.
__device__ inline double rate_direction(double old, double next) {
  return old > 1e-300 ? next / old - 1 : 0;
}

struct Proportions {
  const double* logs;  // (n_rows, n_columns)
  Index n_rows, n_columns;

  // A row's exposure is the sum of `count(row, column)`.
  template <typename Count>
  __device__ void find_step(const double* next, Count count, double* direction,
                            double* information) const {
    with_row_sums(count, [&](Index at, double exposure) {
      const double old = exp(logs[at]);
      direction[at] = rate_direction(old, exp(next[at])), information[at] = exposure * old;
    });
  }

  __device__ void go(const double* move, double* moved) const {
    const auto unscaled = [&](Index at) { return logs[at] + 2 * log1p(move[at] / 2); };
    with_row_sums([&](Index row, Index j) { return exp(unscaled(row * n_columns + j)); },
                  [&](Index at, double total) { moved[at] = unscaled(at) - log(total); });
  }

 private:
  template <typename Term, typename Visit>
  __device__ void with_row_sums(Term term, Visit visit) const {
#pragma unroll 1
    for (Index row = warp_index(); row < n_rows; row += warp_count()) {
      double total = 0;
#pragma unroll 1
      for (Index j = lane_index(); j < n_columns; j += kWarpSize) total += term(row, j);
      total = warp_reduce(total, Sum());
#pragma unroll 1
      for (Index j = lane_index(); j < n_columns; j += kWarpSize) visit(row * n_columns + j, total);
    }
    __syncthreads();
  }
};

// The coordinates are the means', and then the matrices'.
struct Gaussians {
  Index n_gaussians, n_dims;
  bool diagonal, spherical;
  Index sharing;                              // Gaussians in a row that have the same matrix
  double* means;                              // (n_gaussians, D)
  double *covariances, *factors, *whiteners;  // (matrices, D, D), or their diagonals

  // `count(k)` is the weight of Gaussian k's rows.
  template <typename Count>
  __device__ void find_step(const Gaussians& next, Count count, bool fixed_covariances,
                            double* direction, double* information) const {
    const Index n = n_dims;
    for_entries(n_gaussians, n, [&](Index k, Index i) {
      const auto shift = [&](Index j) { return next.means[k * n + j] - means[k * n + j]; };
      direction[k * n + i] = times(matrix(whiteners, k / sharing), i, shift);
      information[k * n + i] = count(k);
    });
    const auto shift = [&](Index k, Index i) { return direction[k * n + i]; };
    if (diagonal) {
      const Index width = spherical ? n : 1;
      return for_entries(n_gaussians, n / width, [&](Index k, Index i) {
        const double spread = sum_of(i, i + width, [&](Index j) {
          const Index at = k * n + j;
          return next.covariances[at] * square(whiteners[at]) + square(shift(k, j)) - 1;
        });
        direction[of_matrix(k, i, i)] = fixed_covariances ? 0 : spread / width;
        information[of_matrix(k, i, i)] = count(k) * width / 2;
      });
    }
    // The whitener times the new factor is a triangle. It waits where the information will be.
    for_triangles([&](Index m, Index i, Index j) {
      information[of_matrix(m, i, j)] = sum_of(j, i + 1, [&](Index c) {
        return matrix(whiteners, m)[i * n + c] * matrix(next.factors, m)[c * n + j];
      });
    });
    const auto rows = [&](Index m) { return sum_of(m * sharing, (m + 1) * sharing, count); };
    for_triangles([&](Index m, Index i, Index j) {
      const double within = sum_of(0, j + 1, [&](Index c) {
        return information[of_matrix(m, i, c)] * information[of_matrix(m, j, c)];
      });
      const auto part = [&](Index k) { return count(k) * shift(k, i) * shift(k, j); };
      const double between =
          sharing == 1 ? shift(m, i) * shift(m, j)
                       : sum_of(m * sharing, (m + 1) * sharing, part) / max(rows(m), 1e-300);
      direction[of_matrix(m, i, j)] = fixed_covariances ? 0 : within + between - (i == j);
    });
    for_triangles([&](Index m, Index i, Index j) {
      information[of_matrix(m, i, j)] = rows(m) / (1 + (i == j));
    });
  }

  // The entries above the diagonals of the factors and whiteners must be zero already.
  __device__ void go(const double* move, bool fixed_covariances, const Gaussians& moved) const {
    for_entries(n_gaussians, n_dims, [&](Index k, Index i) {
      const auto shift = [&](Index j) { return move[k * n_dims + j]; };
      const Index at = k * n_dims + i;
      moved.means[at] = means[at] + times(matrix(factors, k / sharing), i, shift);
    });
    if (!fixed_covariances) diagonal ? move_variances(move, moved) : move_matrices(move, moved);
  }

 private:
  __device__ double* matrix(double* all, Index m) const {
    return all + m * (diagonal ? n_dims : n_dims * n_dims);
  }

  __device__ Index of_matrix(Index m, Index i, Index j) const {
    const Index n = n_dims, first = n_gaussians * n;
    if (diagonal) return first + (spherical ? m : m * n + i);
    return first + m * (n * (n + 1) / 2) + i * (i + 1) / 2 + j;
  }

  // Entry i of a factor or a whitener times a vector.
  template <typename Entry>
  __device__ double times(const double* lower, Index i, Entry vector) const {
    if (diagonal) return lower[i] * vector(i);
    return sum_of(0, i + 1, [&](Index j) { return lower[i * n_dims + j] * vector(j); });
  }

  template <typename Visit>
  __device__ void for_triangles(Visit visit) const {
    const unsigned n = n_dims;
    for_entries(n_gaussians / sharing * n, n, [&](unsigned row, unsigned j) {
      if (j <= row % n) visit(row / n, row % n, j);
    });
  }

  __device__ void move_variances(const double* move, const Gaussians& moved) const {
    for_entries(n_gaussians, n_dims, [&](Index k, Index i) {
      const Index at = k * n_dims + i;
      const double deviation = factors[at] * exp(move[of_matrix(k, i, i)] / 2);
      moved.covariances[at] = square(deviation);
      moved.factors[at] = deviation, moved.whiteners[at] = 1 / deviation;
    });
  }

  // A product of triangles is the new Cholesky factor, so nothing needs to be factored.
  __device__ void move_matrices(const double* move, const Gaussians& moved) const {
    const Index n = n_dims;
    for_triangles([&](Index m, Index i, Index j) {
      const double* row = matrix(factors, m) + i * n;
      matrix(moved.factors, m)[i * n + j] =
          row[j] * exp(move[of_matrix(m, j, j)] / 2) +
          sum_of(j + 1, i + 1, [&](Index c) { return row[c] * move[of_matrix(m, c, j)]; });
    });
    for_triangles([&](Index m, Index i, Index j) {
      const double* lower = matrix(moved.factors, m);
      double* covariance = matrix(moved.covariances, m);
      covariance[i * n + j] = covariance[j * n + i] =
          sum_of(0, j + 1, [&](Index c) { return lower[i * n + c] * lower[j * n + c]; });
    });
    for_entries(n_gaussians / sharing, n, [&](Index m, Index j) {
      const double* lower = matrix(moved.factors, m);
      double* inverse = matrix(moved.whiteners, m);
      for (Index i = j; i < n; ++i) {
        const double known =
            sum_of(j, i, [&](Index c) { return lower[i * n + c] * inverse[c * n + j]; });
        inverse[i * n + j] = ((i == j) - known) / lower[i * n + i];
      }
    });
  }
};
