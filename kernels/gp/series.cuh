// The Kalman filter of a GP along one column, in dual numbers. Its matrices never reach memory.
//
// gp/_cuda/series.py writes the struct `Model`. It is a Layout, as in statespace/system.cuh, with
//
//   kWidth, kColumn                                 of a row of priors, and of x
//   power(place)                                    that to which a row holds a hyperparameter
//   entries(parameter, covariate, fixed, varying)   those of the matrices, for one step

#pragma once

#include "common/dual.cuh"
#include "gp/problem.cuh"

// Adding to -0.0 changes no number, so the compiler drops the first addition of such a sum.
__device__ inline Dual empty_sum() { return {-0.0, -0.0}; }

template <typename Model>
struct Matrices {
  static constexpr int kSize = Model::kSize;
  Dual fixed[Model::kFixed], varying[Model::kVarying];

  template <typename Pattern, typename Visit>
  __device__ void row(int i, Visit visit) const {
    const Dual* free = (Pattern::kVaries ? varying : fixed) + Pattern::kFirst;
    Pattern::row(i, free, [&](int j, auto value, int) { visit(j, value); });
  }

  template <typename Pattern>
  __device__ Dual at(int i, int j) const {
    Dual found = empty_sum();
    row<Pattern>(i, [&](int column, Dual value) { found = column == j ? value : found; });
    return found;
  }

  template <typename Pattern>
  __device__ Dual dot(int i, const Dual* vector, Dual total = empty_sum()) const {
    row<Pattern>(i, [&](int j, auto value) { total.add_product(value, vector[j]); });
    return total;
  }

  __device__ Dual observed(const Dual* vector, Dual total = empty_sum()) const {
    return dot<typename Model::Loading>(0, vector, total);
  }

  __device__ void move(Dual (&vector)[kSize]) const {
    Dual moved[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) moved[i] = dot<typename Model::Transition>(i, vector);
#pragma unroll
    for (int i = 0; i < kSize; ++i) vector[i] = moved[i];
  }

  // The prior variance of an observation. Each term's first state has a variance of 1.
  __device__ double diagonal() const {
    double total = at<typename Model::Noise>(0, 0).value;
    row<typename Model::Loading>(0, [&](int, Dual value) { total += square(value.value); });
    return total;
  }
};

template <int Size>
struct Innovation {
  Dual error, variance, precision, gain[Size];
};

template <int Size>
struct State {
  static constexpr int kUnroll = Size <= 8 ? Size : 1;
  Dual mean[Size], covariance[Size][Size];

  template <typename Model>
  __device__ void start(const Matrices<Model>& matrices) {
#pragma unroll
    for (int i = 0; i < Size * Size; ++i) {
      covariance[i / Size][i % Size] = matrices.fixed[Model::kInitial + Size + i];
    }
  }

  template <typename Model>
  __device__ void predict(const Matrices<Model>& matrices) {
    matrices.move(mean);
#pragma unroll kUnroll
    for (int i = 0; i < Size; ++i) matrices.move(covariance[i]);
    Dual moved[Size][Size];
#pragma unroll kUnroll
    for (int j = 0; j < Size; ++j) {
      Dual column[Size];
#pragma unroll
      for (int l = 0; l < Size; ++l) column[l] = covariance[l][j];
#pragma unroll
      for (int i = 0; i < Size; ++i) {
        const Dual added = matrices.template at<typename Model::Process>(i, j);
        moved[i][j] = matrices.template dot<typename Model::Transition>(i, column, added);
      }
    }
    for_lower([&](int i, int j) { covariance[i][j] = covariance[j][i] = moved[i][j]; });
  }

  template <typename Model>
  __device__ Innovation<Size> observe(const Matrices<Model>& matrices, double y) {
    Innovation<Size> found;
    Dual cross[Size];
#pragma unroll kUnroll
    for (int i = 0; i < Size; ++i) cross[i] = matrices.observed(covariance[i]);
    found.variance = matrices.observed(cross, matrices.template at<typename Model::Noise>(0, 0));
    found.precision = 1 / found.variance;
    found.error = y - matrices.template at<typename Model::Offset>(0, 0) - matrices.observed(mean);
#pragma unroll
    for (int i = 0; i < Size; ++i) {
      found.gain[i] = cross[i] * found.precision;
      mean[i].add_product(found.gain[i], found.error);
    }
    for_lower([&](int i, int j) {
      covariance[i][j].add_product(-found.gain[i], cross[j]);
      covariance[j][i] = covariance[i][j];
    });
    return found;
  }

  template <typename Visit>
  __device__ static void for_lower(Visit visit) {
#pragma unroll kUnroll
    for (int i = 0; i < Size; ++i) {
#pragma unroll kUnroll
      for (int j = 0; j < Size; ++j) {
        if (j <= i) visit(i, j);
      }
    }
  }
};

// One thread's part of one series, with the derivative by one place of its row of priors. Threads
// go by task, then by target, then by segment, then by that place.
template <typename Stored, typename Model>
struct Segment {
  const Stored *x, *y;
  const double* point_noise;
  const Index* order;
  Index n_dims, n_outputs, first_point, n_points, start, stop;
  bool is_first, is_unsorted = false, is_odd = false;
  Dual parameters[Model::kWidth + 1];

  __device__ Segment(const Stored* all_x, const Stored* all_y, const double* all_noise,
                     const double* priors, const Task* tasks, Index n_outputs, const Index* order,
                     double jitter, Index n_dims, Index n_targets, Index n_tangents,
                     Index n_segments)
      : order(order), n_dims(n_dims), n_outputs(n_outputs) {
    const Index piece = global_thread_index() / n_tangents, series = piece / n_segments;
    const Task task = tasks[series / n_targets];
    first_point = task.first_point, n_points = task.n_points;
    x = all_x + first_point * n_dims + Model::kColumn;
    y = all_y + task.first_target + series % n_targets;
    point_noise = all_noise ? all_noise + task.first_noise + series % n_targets : nullptr;
    const Index length = ceil_div(n_points, n_segments);
    start = min(piece % n_segments * length, n_points), stop = min(start + length, n_points);
    is_first = piece % n_segments == 0;
    const int moved = kNoise + global_thread_index() % n_tangents;
#pragma unroll
    for (int place = 0; place < Model::kWidth; ++place) {
      const double own = priors[task.prior * Model::kWidth + place];
      parameters[place] = {own, place != moved   ? 0
                                : place == kMean ? 1
                                                 : Model::power(place) * own};
    }
    parameters[Model::kWidth] = jitter;
  }

  __device__ Matrices<Model> matrices(double gap, double time, double noise) const {
    Matrices<Model> found;
    const double covariates[] = {gap, time, noise};
    Model::entries(parameters, covariates, found.fixed, found.varying);
    return found;
  }

  // Calls visit(matrices, y) for each step. A point is read a step early, which hides the wait.
  template <typename Visit>
  __device__ void walk(Visit visit) {
    if (start == stop) return;
    double before = read(max(start - 1, Index(0))).time;
    Point next = read(start);
    for (Index t = start; t < stop; ++t) {
      const Point point = next;
      next = read(min(t + 1, stop - 1));
      is_unsorted |= point.time < before;
      is_odd |= !(point.noise >= 0) || !isfinite(point.time + point.noise) || isinf(point.y);
      visit(matrices(point.time - before, point.time, point.noise), point.y);
      before = point.time;
    }
  }

 private:
  struct Point {
    double time, y, noise;
  };

  __device__ Point read(Index t) const {
    const Index i = order ? order[first_point + t] - first_point : t;
    return {x[i * n_dims], y[i * n_outputs], point_noise ? point_noise[i * n_outputs] : 0};
  }
};
