// The log marginal likelihood of GPs along one column, and its gradient, in linear time.
//
// If the series are too few to fill the card, each is cut into segments. `condense_segments` finds
// what each does to an unknown start, `join_segments` walks over them for the starts, and
// `filter_segments` goes from those. This is the scan of Sarkka and Garcia-Fernandez (2021).
//
// Reference: gp._reference.series.

#include "gp/series.cuh"

#define SERIES_PARAMETERS                                                              \
  GP_PARAMETERS, const Index *__restrict__ order /* (rows,) or null */, double jitter, \
      Index n_dims, Index n_targets, Index n_tangents, Index n_segments, Index n_threads

#define OWN_SEGMENT                                                                          \
  Segment<Stored, Model>(x, y, point_noise, priors, tasks, n_outputs, order, jitter, n_dims, \
                         n_targets, n_tangents, n_segments)

// From a known start s, a segment's filter ends with the mean end.mean + sum(s[k] * carried[k]),
// and its log-likelihood has the slope score - information s.
template <int Size>
struct Effect {
  State<Size> end;
  Dual carried[Size][Size], score[Size], information[Size][Size];
};

// Launch: a thread for each Segment. A series' first has its own start, and carries nothing.
template <typename Stored, typename Model>
__global__ void __launch_bounds__(64) condense_segments(SERIES_PARAMETERS, double* effects) {
  if (global_thread_index() >= n_threads) return;
  constexpr int kSize = Model::kSize;
  auto segment = OWN_SEGMENT;
  Effect<kSize> effect;
  if (segment.is_first) effect.end.start(segment.matrices(0, 0, 0));
#pragma unroll
  for (int k = 0; k < kSize; ++k) effect.carried[k][k] = !segment.is_first;
  segment.walk([&](const Matrices<Model>& matrices, double value) {
    effect.end.predict(matrices);
#pragma unroll State < kSize> ::kUnroll
    for (int k = 0; k < kSize; ++k) matrices.move(effect.carried[k]);
    if (isnan(value)) return;
    const auto found = effect.end.observe(matrices, value);
    Dual seen[kSize], weighted[kSize];
#pragma unroll State < kSize> ::kUnroll
    for (int k = 0; k < kSize; ++k) {
      seen[k] = matrices.observed(effect.carried[k]), weighted[k] = seen[k] * found.precision;
      effect.score[k].add_product(weighted[k], found.error);
#pragma unroll
      for (int i = 0; i < kSize; ++i) effect.carried[k][i].add_product(-found.gain[i], seen[k]);
    }
    State<kSize>::for_lower([&](int i, int j) {
      effect.information[i][j].add_product(weighted[i], seen[j]);
      effect.information[j][i] = effect.information[i][j];
    });
  });
  reinterpret_cast<Effect<kSize>*>(effects)[global_thread_index()] = effect;
}

template <int Size, typename Visit>
__device__ void each(Visit visit) {
#pragma unroll(Size <= 4 ? Size : 1)
  for (int i = 0; i < Size; ++i) visit(i);
}

template <int Size, typename Left, typename Right>
__device__ Dual sum_of(Dual total, Left left, Right right) {
  each<Size>([&](int l) { total.add_product(left(l), right(l)); });
  return total;
}

// Replaces `right` by left^-1 right, by elimination with the largest pivot of each column.
template <int Size>
__device__ void solve(Dual (&left)[Size][Size], Dual (&right)[Size][Size]) {
  const auto exchange = [](Dual& a, Dual& b) {
    const Dual first = a;
    a = b, b = first;
  };
  each<Size>([&](int k) {
    each<Size>([&](int i) {
      if (i <= k || !(fabs(left[i][k]) > fabs(left[k][k]))) return;
      each<Size>(
          [&](int j) { exchange(left[i][j], left[k][j]), exchange(right[i][j], right[k][j]); });
    });
    const Dual inverse = 1 / left[k][k];
    each<Size>(
        [&](int j) { left[k][j] = left[k][j] * inverse, right[k][j] = right[k][j] * inverse; });
    each<Size>([&](int i) {
      if (i == k) return;
      const Dual multiple = -left[i][k];
      each<Size>([&](int j) {
        left[i][j].add_product(multiple, left[k][j]),
            right[i][j].add_product(multiple, right[k][j]);
      });
    });
  });
}

// The state after a segment, from that before it.
template <int Size>
__device__ State<Size> passed(State<Size> state, const Effect<Size>& effect) {
  Dual shrinking[Size][Size], pull[Size], half[Size][Size];
  auto& covariance = state.covariance;
  const auto row = [](const Dual* own) { return [own](int l) { return own[l]; }; };
  const auto carried = [&](int i) { return [&effect, i](int k) { return effect.carried[k][i]; }; };
  each<Size>([&](int i) {
    pull[i] = -sum_of<Size>(-effect.score[i], row(effect.information[i]), row(state.mean));
    each<Size>([&](int j) {
      shrinking[i][j] = sum_of<Size>(i == j, row(covariance[i]), row(effect.information[j]));
    });
  });
  solve(shrinking, covariance);
  each<Size>([&](int i) {
    state.mean[i] = sum_of<Size>(state.mean[i], row(covariance[i]), row(pull));
    each<Size>([&](int j) { half[j][i] = sum_of<Size>(0, row(covariance[i]), carried(j)); });
  });
  State<Size> after;
  each<Size>([&](int i) {
    after.mean[i] = sum_of<Size>(effect.end.mean[i], carried(i), row(state.mean));
    each<Size>([&](int j) {
      if (j > i) return;
      after.covariance[i][j] = after.covariance[j][i] =
          sum_of<Size>(effect.end.covariance[i][j], carried(i), row(half[j]));
    });
  });
  return after;
}

// Launch: a thread for each place of each series.
template <int Size>
__global__ void __launch_bounds__(32)
    join_segments(const double* __restrict__ effects, double* __restrict__ starts, Index n_tangents,
                  Index n_segments, Index n_chains) {
  const Index chain = global_thread_index();
  if (chain >= n_chains) return;
  const Index first = chain / n_tangents * n_segments * n_tangents + chain % n_tangents;
  const auto* own = reinterpret_cast<const Effect<Size>*>(effects) + first;
  State<Size> state = own->end;
  for (Index k = 1; k < n_segments; ++k) {
    const char* ahead =
        reinterpret_cast<const char*>(own + min(k + 4, n_segments - 1) * n_tangents);
#pragma unroll
    for (int at = 0; at < min(int(sizeof(*own)), 1024); at += 32) prefetch(ahead + at);
    reinterpret_cast<State<Size>*>(starts)[first + k * n_tangents] = state;
    state = passed(state, own[k * n_tangents]);
  }
}

// Launch: a thread for each Segment. troubles[1] reports points that are out of order.
template <typename Stored, typename Model>
__global__ void __launch_bounds__(64)
    filter_segments(SERIES_PARAMETERS, const double* __restrict__ starts,
                    double* __restrict__ totals,  // (n_threads, 2): the value and its derivative
                    int* troubles) {
  const Index thread = global_thread_index();
  if (thread >= n_threads) return;
  auto segment = OWN_SEGMENT;
  State<Model::kSize> state;
  if (segment.is_first) {
    state.start(segment.matrices(0, 0, 0));
  } else {
    state = reinterpret_cast<const State<Model::kSize>*>(starts)[thread];
  }
  // Variances are multiplied up, which spares a logarithm for each.
  Dual total;
  double mantissa = 1;
  Index exponent = 0, count = 0;
  bool is_singular = false;
  const int size = min(segment.n_points, Index(1) << 30);
  segment.walk([&](const Matrices<Model>& matrices, double value) {
    state.predict(matrices);
    if (isnan(value)) return;
    const auto found = state.observe(matrices, value);
    is_singular |= !is_sound(found.variance.value, matrices.diagonal(), size);
    total.add_product(found.error * found.precision, found.error);
    total.slope += found.variance.slope * found.precision.value;
    mantissa *= found.variance.value;
    const int whole = exponent_of(mantissa);
    mantissa *= power_of_two<double>(-whole);
    exponent += whole, ++count;
  });
  total.value += log(mantissa) + exponent * kLn2 + count * kLog2Pi;
  totals[2 * thread] = is_singular ? not_a_number<double>() : -0.5 * total.value;
  totals[2 * thread + 1] = -0.5 * total.slope;
  if (segment.is_unsorted && !order) troubles[1] = 1;
  for (Index i = segment.start * n_dims; n_dims > 1 && i < segment.stop * n_dims; ++i) {
    segment.is_odd |= !isfinite(segment.x[i - Model::kColumn]);
  }
  if (segment.is_odd) raise_flag(flag);
}

// Launch: a thread for each place of each task. troubles[0] reports one that failed.
__global__ void add_segments(const Task* __restrict__ tasks, const double* __restrict__ totals,
                             double* __restrict__ summary,    // (all tasks, 2)
                             double* __restrict__ gradients,  // (all tasks, 1 + n_tangents) or null
                             Index n_tasks, Index n_pieces, Index n_tangents, double jitter,
                             int* troubles, int* flag) {
  const Index number = global_thread_index() / n_tangents;
  const Index tangent = global_thread_index() % n_tangents;
  if (number >= n_tasks) return;
  double value = 0, slope = 0;
#pragma unroll 8
  for (Index piece = number * n_pieces; piece < (number + 1) * n_pieces; ++piece) {
    const auto own = load_vector<2>(totals + 2 * (piece * n_tangents + tangent));
    value += own[0], slope += own[1];
  }
  const Index index = tasks[number].index;
  if (gradients) gradients[index * (1 + n_tangents) + 1 + tangent] = isnan(value) ? value : slope;
  if (jitter > 0 || !isfinite(value + (gradients ? slope : 0))) raise_flag(flag);
  if (tangent > 0) return;
  if (gradients) gradients[index * (1 + n_tangents) + kScale] = value;
  summary[2 * index] = value, summary[2 * index + 1] = jitter;
  if (isnan(value)) troubles[0] = 1;
}
