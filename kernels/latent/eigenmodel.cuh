// The likeliest covariances under one of mclust's constraints. Reference: _latent.eigenmodels.
//
// The whole block calls each method. Axes are found by turning pairs of them: by Jacobi's rule to
// make one matrix diagonal, and by Flury and Gautschi's to suit all the classes at once.

#pragma once

#include "fitting/coordinates.cuh"
#include "gpustats._latent.eigenmodels:MOST_ROUNDS"
#include "gpustats._latent.eigenmodels:SETTLED"
#include "latent/elliptical_units.cuh"

class Eigenmodel {
 public:
  // `scratch` has room for `_latent._cuda.updates.eigenmodel_scratch` numbers.
  __device__ Eigenmodel(const EllipticalUnits& units, double* scratch)
      : units(units), n(units.n), n_classes(units.term.n_classes), matrices(scratch) {}

  // The model's covariances for classes whose rows have the spreads `entry(k, i, j)`. Any search
  // starts from the units' own. The result is (classes, n, n), in the scratch.
  template <typename Entry>
  __device__ const double* likeliest(Entry entry) const {
    bool is_lost = false;
    for_matrices(n_classes, [&](int k, int i, int j) {
      const double value = turned(k, i, j) = entry(k, i, j);
      is_lost |= !isfinite(value + units.covariance(k, i, j) + units.count(k));
    });
    if (__syncthreads_or(is_lost)) {
      for_matrices(n_classes,
                   [&](int k, int i, int j) { turned(k, i, j) = not_a_number<double>(); });
    } else {
      constrain();
    }
    return matrices;
  }

 private:
  static constexpr int kMostSweeps = 60;
  static constexpr double kDiagonal = 1e-14;  // A smaller correlation is left as it is.
  static constexpr double kLeast = 1e-300;

  struct Turn {
    double cosine, sine;
  };

  const EllipticalUnits& units;
  const int n, n_classes;
  double* const matrices;
  const bool shares_axes = units.term.orientations != 'V';
  double* const all_axes = matrices + (n_classes + 1) * n * n;
  double* const turns = all_axes + n_classes * n * n;  // (classes, n, 2)
  double* const variances = turns + 2 * n_classes * n;
  double* const volumes = variances + n_classes * n;
  double* const shares = volumes + n_classes;
  double* const shape = shares + n_classes;

  // A class's spread along its axes. After the last class comes a blend of the covariances.
  __device__ double& turned(int k, int i, int j) const { return matrices[(k * n + i) * n + j]; }
  __device__ double along(int k, int d) const { return max(turned(k, d, d), kLeast); }
  __device__ int axes_of(int k) const { return shares_axes ? 0 : k; }
  __device__ double& axis(int k, int i, int d) const {
    return all_axes[(axes_of(k) * n + i) * n + d];
  }

  template <typename Visit>
  __device__ void for_matrices(int count, Visit visit) const {
    for_entries(count * n, n, [&](unsigned row, int j) { visit(row / n, row % n, j); });
  }

  template <typename Value>
  __device__ double pooled(Value value) const {
    return sum_of(0, n_classes, [&](int k) { return shares[k] * value(k); });
  }

  template <typename Value>
  __device__ double volume_of(Value value) const {
    return exp(sum_of(0, n, [&](int d) { return log(max(value(d), kLeast)); }) / n);
  }

  __device__ __noinline__ void constrain() const {
    const auto count = [&](int k) { return max(units.count(k), kLeastCount); };
    for_entries(n_classes, 1,
                [&](int k, int) { shares[k] = count(k) / sum_of(0, n_classes, count); });
    find_axes();
    for_entries(n_classes, n, [&](int k, int d) {
      variances[k * n + d] = sum_of(0, n, [&](int i) {
        const auto part = [&](int j) { return units.covariance(k, i, j) * axis(k, j, d); };
        return axis(k, i, d) * sum_of(0, n, part);
      });
    });
    for_entries(n_classes, 1, [&](int k, int) {
      volumes[k] = volume_of([&](int d) { return variances[k * n + d]; });
    });
    bool is_settled = units.term.orientations != 'E';
#pragma unroll 1
    for (int round = 0;; ++round) {
      fit_variances();
      if (is_settled || round == kMostRounds) break;
      is_settled = !sweep(false);
    }
    for_matrices(n_classes, [&](int k, int i, int j) {
      const auto part = [&](int d) { return axis(k, i, d) * axis(k, j, d) * variances[k * n + d]; };
      turned(k, i, j) = sum_of(0, n, part);
    });
  }

  // Those of each class's spread, or those that the units' covariances share, by rising variance.
  __device__ void find_axes() const {
    for_matrices(shares_axes ? 1 : n_classes, [&](int k, int i, int j) { axis(k, i, j) = i == j; });
    if (units.term.orientations == 'I') return;
    for_matrices(shares_axes, [&](int, int i, int j) {
      turned(n_classes, i, j) = sum_of(0, n_classes, [&](int k) {
        const double trace = sum_of(0, n, [&](int d) { return units.covariance(k, d, d); });
        return sqrt(2.0 + k) / trace * units.covariance(k, i, j);
      });
    });
#pragma unroll 1
    for (int n_done = 0; n_done < kMostSweeps && sweep(true);) ++n_done;
  }

  // Turns every pair of axes once, and returns whether any has moved.
  __device__ __noinline__ bool sweep(bool by_jacobi) const {
    const int n_axes = shares_axes ? 1 : n_classes, n_turned = n_classes + shares_axes;
    bool has_moved = false;
#pragma unroll 1
    for (int total = 0; total < n; ++total) {
      // Axis i is paired with axis total - i, so none is in two pairs.
      const auto for_pairs = [&](int count, auto visit) {
        for_entries(count, n, [&](int row, int i) {
          const int j = (total - i + n) % n;
          if (i < j) visit(row, i, j);
        });
      };
      const auto turn_of = [&](int k, int i) { return turns + 2 * (axes_of(k) * n + i); };
      const auto turn = [&](int k, int i, double& first, double& second) {
        const double cosine = turn_of(k, i)[0], sine = turn_of(k, i)[1], old = first;
        first = cosine * old + sine * second, second = cosine * second - sine * old;
      };
      for_pairs(n_axes, [&](int k, int i, int j) {
        const Turn own = by_jacobi ? jacobi(shares_axes ? n_classes : k, i, j) : flury(i, j);
        has_moved |= by_jacobi ? own.sine != 0 : own.cosine < 0 || fabs(own.sine) >= kSettled;
        turn_of(k, i)[0] = own.cosine, turn_of(k, i)[1] = own.sine;
      });
      for_pairs(n_turned * n, [&](int row, int i, int j) {
        const int k = row / n;
        turn(k, i, turned(k, row % n, i), turned(k, row % n, j));
        if (k < n_axes) turn(k, i, axis(k, row % n, i), axis(k, row % n, j));
      });
      for_pairs(n_turned * n, [&](int row, int i, int j) {
        turn(row / n, i, turned(row / n, i, row % n), turned(row / n, j, row % n));
      });
    }
    return __syncthreads_or(has_moved);
  }

  // The least turn that leaves two axes uncorrelated, and then an exact swap if they are out of
  // order. That keeps the digits of a variance that is far smaller than the other.
  __device__ Turn jacobi(int k, int i, int j) const {
    const double first = turned(k, i, i), second = turned(k, j, j);
    const double across = turned(k, i, j) + turned(k, j, i);
    Turn own = {1, 0};
    if (fabs(across) > kDiagonal * sqrt(fabs(first)) * sqrt(fabs(second))) {
      sincos(atan(across / (first - second)) / 2, &own.sine, &own.cosine);
    }
    return first < second || (first == second && own.sine == 0) ? own : Turn{-own.sine, own.cosine};
  }

  __device__ Turn flury(int i, int j) const {
    const auto pull = [&](int k) { return 1 / variances[k * n + j] - 1 / variances[k * n + i]; };
    const double across = pooled([&](int k) { return pull(k) * 2 * turned(k, i, j); });
    const double gap = pooled([&](int k) { return pull(k) * (turned(k, i, i) - turned(k, j, j)); });
    Turn own;
    sincos(atan2(across, gap) / 2, &own.sine, &own.cosine);
    return own;
  }

  __device__ void fit_variances() const {
    const Index shapes = units.term.shapes;
    const bool equal_volumes = units.term.volumes == 'E';
    if (shapes == 'E' && !equal_volumes) return fit_one_shape();
    for_entries(n_classes * (shapes == 'V'), 1,
                [&](int k, int) { volumes[k] = volume_of([&](int d) { return along(k, d); }); });
    for_entries(n_classes, n, [&](int k, int d) {
      double& own = variances[k * n + d];
      if (shapes == 'V') {
        own = along(k, d);
        if (equal_volumes) own *= pooled([&](int other) { return volumes[other]; }) / volumes[k];
      } else {
        const int first = shapes == 'I' ? 0 : d, count = shapes == 'I' ? n : 1;
        own = pooled([&](int other) {
          return sum_of(first, first + count, [&](int c) { return along(other, c); }) / count;
        });
      }
    });
  }

  // The shape and the volumes take turns, from the volumes as they are.
  __device__ void fit_one_shape() const {
    const auto shape_volume = [&] { return volume_of([&](int d) { return shape[d]; }); };
#pragma unroll 1
    for (int round = 0; round < kMostRounds; ++round) {
      for_entries(n, 1, [&](int d, int) {
        shape[d] = pooled([&](int k) { return along(k, d) / volumes[k]; });
      });
      bool has_moved = false;
      for_entries(n_classes, 1, [&](int k, int) {
        const double mean = sum_of(0, n, [&](int d) { return along(k, d) / shape[d]; }) / n;
        const double volume = mean * shape_volume();
        has_moved |= fabs(volume - volumes[k]) > kSettled * volume;
        volumes[k] = volume;
      });
      if (!__syncthreads_or(has_moved)) break;
    }
    for_entries(n_classes, n, [&](int k, int d) {
      variances[k * n + d] = volumes[k] * (shape[d] / shape_volume());
    });
  }
};
