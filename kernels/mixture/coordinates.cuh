// Local coordinates about a mixture: its weights, then its means, then its covariances.
//
// The whole block calls these. Reference: _fitting.coordinates, and ParameterLayout.pack.

#pragma once

#include "common/block.cuh"
#include "mixture/records.cuh"

struct Coordinates {
  Mixture origin;

  // EM's direction from the origin to `next`, and the information in each coordinate.
  __device__ void find_step(const Mixture& next, double weight, double* direction,
                            double* information) const {
    const Index n = origin.n_dims;
    const auto count = [&](Index k) { return weight * exp(next.log_weight(k)); };
    for_components([&](Index k) {
      const double old = exp(origin.log_weight(k));
      direction[k] = old > 1e-300 ? exp(next.log_weight(k)) / old - 1 : 0;
      information[k] = weight * old;
    });
    for_columns(origin.n_components, [&](Index k, Index i) {
      const auto shift = [&](Index j) { return next.mean(k)[j] - origin.mean(k)[j]; };
      direction[of_mean(k, i)] = times(origin.whitener(k), i, shift);
      information[of_mean(k, i)] = count(k);
    });
    const auto shift = [&](Index k, Index i) { return direction[of_mean(k, i)]; };
    if (origin.diagonal) {
      for_columns(origin.n_components, [&](Index k, Index i) {
        if (origin.pooled && i > 0) return;
        const Index width = origin.pooled ? n : 1;
        const double spread = sum_of(i, i + width, [&](Index j) {
          return next.covariance(k)[j] * square(origin.whitener(k)[j]) + square(shift(k, j)) - 1;
        });
        direction[of_matrix(k, i, i)] = spread / width;
        information[of_matrix(k, i, i)] = count(k) * width / 2;
      });
      return;
    }
    // The whitener times the new factor is a triangle. It waits where the information will be.
    for_triangles([&](Index k, Index i, Index j) {
      information[of_matrix(k, i, j)] = sum_of(j, i + 1, [&](Index c) {
        return origin.whitener(k)[i * n + c] * next.factor(k)[c * n + j];
      });
    });
    for_triangles([&](Index k, Index i, Index j) {
      const double within = sum_of(0, j + 1, [&](Index c) {
        return information[of_matrix(k, i, c)] * information[of_matrix(k, j, c)];
      });
      const auto part = [&](Index c) {
        return exp(next.log_weight(c)) * shift(c, i) * shift(c, j);
      };
      const double between =
          origin.tied() ? sum_of(0, origin.n_components, part) : shift(k, i) * shift(k, j);
      direction[of_matrix(k, i, j)] = within + between - (i == j);
    });
    for_triangles([&](Index k, Index i, Index j) {
      information[of_matrix(k, i, j)] = (origin.tied() ? weight : count(k)) / (1 + (i == j));
    });
  }

  // About how many rows times directions would owe their variance to a floor of these `units`.
  __device__ double on_the_floor(const double* units, const double* information) const {
    const Index n = origin.n_dims;
    double total = 0;
    for_columns(origin.n_components, [&](Index k, Index j) {
      const auto entry = [&](Index i) { return square(origin.whitener(k)[i * n + j]); };
      const double precision =
          origin.diagonal ? square(origin.whitener(k)[j]) : sum_of(j, n, entry);
      total += information[of_mean(k, j)] * precision * (units ? units[j] : 1);
    });
    return block_reduce(total, Sum());
  }

  // Writes the mixture at `move`, all but its frame.
  __device__ void go(const double* move, const Mixture& moved) const {
    for_columns(origin.n_components, [&](Index k, Index i) {
      const auto shift = [&](Index j) { return move[of_mean(k, j)]; };
      moved.mean(k)[i] = origin.mean(k)[i] + times(origin.factor(k), i, shift);
    });
    origin.diagonal ? move_variances(move, moved) : move_matrices(move, moved);

    const auto unscaled = [&](Index k) { return origin.log_weight(k) + 2 * log1p(move[k] / 2); };
    double total = 0, shift = 0;
    for_components([&](Index k) { total += exp(unscaled(k)); });
    total = block_reduce(total, Sum());
    for_components([&](Index k) {
      const Index n = origin.n_dims, stride = origin.diagonal ? 1 : n + 1;
      const double log_peak =
          sum_of(0, n, [&](Index i) { return log(moved.whitener(k)[i * stride]) - 0.5 * kLog2Pi; });
      const double weight = exp(moved.log_weight(k) = unscaled(k) - log(total));
      moved.offset(k) = moved.log_weight(k) + log_peak;
      shift += weight > 0 ? weight * moved.offset(k) : 0;
    });
    shift = block_reduce(shift, Sum());
    if (threadIdx.x == 0) moved.shift() = shift;
    for_components([&](Index k) { moved.offset(k) -= shift; });
  }

 private:
  __device__ Index of_mean(Index k, Index i) const {
    return origin.n_components + k * origin.n_dims + i;
  }

  __device__ Index of_matrix(Index k, Index i, Index j) const {
    const Index n = origin.n_dims, first = of_mean(origin.n_components, 0);
    if (origin.diagonal) return first + (origin.pooled ? k : k * n + i);
    return first + k * (n * (n + 1) / 2) + i * (i + 1) / 2 + j;
  }

  template <typename Term>
  __device__ static double sum_of(Index first, Index stop, Term term) {
    double total = 0;
#pragma unroll 1
    for (Index c = first; c < stop; ++c) total += term(c);
    return total;
  }

  // Entry i of a factor or a whitener times a vector.
  template <typename Entry>
  __device__ double times(const double* lower, Index i, Entry vector) const {
    if (origin.diagonal) return lower[i] * vector(i);
    return sum_of(0, i + 1, [&](Index j) { return lower[i * origin.n_dims + j] * vector(j); });
  }

  // These three share out their work, and end with a barrier.
  template <typename Visit>
  __device__ void for_components(Visit visit) const {
#pragma unroll 1
    for (Index k = threadIdx.x; k < origin.n_components; k += blockDim.x) visit(k);
    __syncthreads();
  }

  template <typename Visit>
  __device__ void for_columns(Index count, Visit visit) const {
    const unsigned n = origin.n_dims;
#pragma unroll 1
    for (unsigned at = threadIdx.x; at < count * n; at += blockDim.x) visit(at / n, at % n);
    __syncthreads();
  }

  template <typename Visit>
  __device__ void for_triangles(Visit visit) const {
    const unsigned n = origin.n_dims;
    for_columns(origin.n_matrices() * n, [&](unsigned row, unsigned j) {
      if (j <= row % n) visit(row / n, row % n, j);
    });
  }

  __device__ void move_variances(const double* move, const Mixture& moved) const {
    for_columns(origin.n_components, [&](Index k, Index i) {
      const double deviation = origin.factor(k)[i] * exp(move[of_matrix(k, i, i)] / 2);
      moved.covariance(k)[i] = square(deviation);
      moved.factor(k)[i] = deviation, moved.whitener(k)[i] = 1 / deviation;
    });
  }

  // A product of triangles is the new Cholesky factor, so nothing needs to be factored.
  __device__ void move_matrices(const double* move, const Mixture& moved) const {
    const Index n = origin.n_dims;
    for_triangles([&](Index k, Index i, Index j) {
      const double* row = origin.factor(k) + i * n;
      moved.factor(k)[i * n + j] =
          row[j] * exp(move[of_matrix(k, j, j)] / 2) +
          sum_of(j + 1, i + 1, [&](Index c) { return row[c] * move[of_matrix(k, c, j)]; });
    });
    for_triangles([&](Index k, Index i, Index j) {
      const double* lower = moved.factor(k);
      moved.covariance(k)[i * n + j] = moved.covariance(k)[j * n + i] =
          sum_of(0, j + 1, [&](Index c) { return lower[i * n + c] * lower[j * n + c]; });
    });
    for_columns(origin.n_matrices(), [&](Index k, Index j) {
      const double* lower = moved.factor(k);
      double* inverse = moved.whitener(k);
      for (Index i = j; i < n; ++i) {
        const double known =
            sum_of(j, i, [&](Index c) { return lower[i * n + c] * inverse[c * n + j]; });
        inverse[i * n + j] = ((i == j) - known) / lower[i * n + i];
      }
    });
  }
};
