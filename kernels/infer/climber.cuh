// One search for a maximum. Its `Step` holds the parabola at the trial point, and solves for moves.
// That says how threads share the entries: each has the `kOwn` from `first` on, of `size` in all,
// and `sum` adds over the threads. They all take the same branches, and keep the same head.
//
// Reference, where the method is described: infer._reference.search.

#pragma once

#include "common/linalg.cuh"
#include "infer/member.cuh"
#include "infer/runs.cuh"

template <typename Step>
struct Climber {
  static constexpr int N = Step::kOwn;

  Step found;
  double head[Run::kPoint], point[N], trial[N], bend[N];
  double unit, weight;
  const double *low, *high, *kicks;
  double* out;          // the run's row; null for the threads that do not write
  unsigned deviations;  // a bit for each entry that is a normal's deviation
  Index start, max_iter;

  __device__ int trial_place() const { return Run::kPoint + found.size; }
  __device__ int triangle_place() const { return Run::kPoint + 2 * found.size; }
  __device__ int width() const { return triangle_place() + triangle_index(found.size, 0); }

  // `table` is (2 + n_starts, size): the bounds, and then the kicks.
  __device__ __forceinline__ void open(Index number, Search search, const double* survey,
                                       bool has_prior, const double* table) {
    unit = unit_of(survey, has_prior), weight = survey[Survey::kWeight];
    start = number % search.n_starts, max_iter = search.max_iter;
    low = table + found.first, high = low + found.size, kicks = low + (2 + start) * found.size;
  }

  template <typename Value>
  __device__ __forceinline__ void begin(const double* survey, bool has_prior, int n_channels,
                                        Value value_of) {
    for_each<Run::kPoint>([&](int j) { head[j] = 0; });
    for_each<N>([&](int i) { point[i] = trial[i] = value_of(found.first + i), bend[i] = 0; });
    head[Run::kValue] = survey[Survey::kLikelihood] + survey[Survey::kPrior];
    const double n_values = survey[Survey::kNRows] * n_channels;
    if (n_values < (has_prior ? 1 : found.size) || isnan(head[Run::kValue])) {
      head[Run::kStop] = Stop::kFailed;
    }
    if (!out) return;
    for (int j = triangle_place() + found.first; j < width(); j += found.size / N) out[j] = 0;
  }

  __device__ __forceinline__ void load(const double* run) {
    for_each<Run::kPoint>([&](int j) { head[j] = run[j]; });
    run += found.first;
    for_each<N>([&](int i) {
      point[i] = run[Run::kPoint + i], trial[i] = run[trial_place() + i];
      bend[i] = run[triangle_place() + i];
    });
  }

  __device__ __forceinline__ void store() const {
    if (!out) return;
    if (found.first == 0) for_each<Run::kPoint>([&](int j) { out[j] = head[j]; });
    double* own = out + found.first;
    for_each<N>([&](int i) {
      own[Run::kPoint + i] = head[Run::kStop] == Stop::kFailed ? not_a_number<double>() : point[i];
      own[trial_place() + i] = trial[i];
      if (head[Run::kStop] != Stop::kConverged) own[triangle_place() + i] = bend[i];
    });
  }

  // Moves to the trial if it is no worse, and says whether it did.
  __device__ __forceinline__ bool judge() {
    const double sum = found.magnitude();
    const double rise = found.value() - head[Run::kValue], gain = head[Run::kGain];
    const bool is_trial = gain > 0,
               kept = sum < Rules::kOverflow && (!is_trial || rise >= -rounding());
    if (is_trial) {
      const double ratio = gain < rounding() ? 1 : rise / gain;
      const double change = !kept ? 0.25 : ratio < 0.25 ? 0.5 : ratio > 0.6 ? 3 : 1;
      head[Run::kRadius] = change * head[Run::kLength];
      head[Run::kNSlow] += kept && ratio > 1.5 && head[Run::kFullGain] > 0;
      head[Run::kNIter] += 1;
    } else if (!kept) {
      head[Run::kStop] = head[Run::kPhase] >= Phase::kScoring ? Stop::kStalled : Stop::kFailed;
    }
    head[Run::kGain] = 0;
    if (kept) head[Run::kValue] = found.value();
    if (!kept) head[Run::kFullGain] = 0;
    for_each<N>([&](int i) { point[i] = trial[i] = kept ? trial[i] : point[i]; });
    return kept;
  }

  // From the point, to a trial or to the end.
  template <bool Exact>
  __device__ __forceinline__ void step() {
    double scale[N], steepness = 0;
    const unsigned bound = rescale(scale);
    for_each<N>([&](int i) { steepness += square(found.slope(i)); });
    steepness = found.sum(steepness);
    if (head[Run::kPhase] < Phase::kScoring) {
      head[Run::kRadius] = Rules::kFirstRadius * sqrt(steepness + unit);
    }

    const double last = head[Run::kFullGain] / unit;
    double damping = Rules::kRidge, whole_gain = 0, pivot = 0;
#pragma unroll 1
    for (int attempt = 0;; ++attempt) {
      found.solve(damping);
      if (attempt == 0) whole_gain = found.gain, pivot = found.least_pivot();
      head[Run::kFullGain] = attempt == 0 ? whole_gain : 0;
      if (found.length <= 1.2 * head[Run::kRadius] || attempt == Rules::kMostDampings) break;
      // The damping that should bring the step to the radius, by Hebden's iteration.
      const double excess = found.length / head[Run::kRadius] - 1;
      const double more = excess * square(found.length) / found.whitened_square();
      damping = more > 0 ? damping + more : max(4 * damping, 1e-6);
    }
    head[Run::kGain] = found.gain, head[Run::kLength] = found.length;
    const bool is_lost = found.gain < rounding() && found.length > 0.8 * head[Run::kRadius];
    const bool is_stuck = is_lost || !(found.gain > 1e-12 * min(whole_gain, unit));
    for_each<N>([&](int i) { found.move[i] *= scale[i]; });

    if constexpr (Exact) {
      head[Run::kStop] = verdict(whole_gain / unit, last, pivot, is_stuck);
      if (head[Run::kStop] == Stop::kConverged) {
        if (damping != Rules::kRidge) found.solve(Rules::kRidge);
        return report(scale, bound);
      }
    } else {
      go_on_scoring(scale, steepness, whole_gain / unit, is_stuck);
    }
    for_each<N>([&](int i) {
      const double least = Rules::kReach * (low[i] - point[i]);
      trial[i] = point[i] + min(max(found.move[i], least), Rules::kReach * (high[i] - point[i]));
    });
  }

 private:
  __device__ double rounding() const { return 0x1p-46 * (fabs(head[Run::kValue]) + unit); }

  // Adds the bounds' pull, and scales by the diagonal. Returns a bit for each entry that is held.
  __device__ __forceinline__ unsigned rescale(double (&scale)[N]) {
    unsigned bound = 0;
    const double memory = head[Run::kPhase] == Phase::kScoring ? Rules::kMemory : 0;
    for_each<N>([&](int i) {
      double &diagonal = found.diagonal(i), &slope = found.slope(i);
      const double room = slope > 0 ? high[i] - point[i] : point[i] - low[i];
      double pull = 0;
      if (slope != 0 && !isinf(room)) {
        pull = fabs(slope) * room < Rules::kOnABound ? 1e300 : fabs(slope) / room;
      }
      bend[i] = max(fabs(diagonal), memory * bend[i]);
      diagonal += pull;
      bound |= unsigned(pull > bend[i]) << i;
      const double size = bend[i] + pull > 0 ? bend[i] + pull : square(slope);
      scale[i] = size > 0 ? rsqrt(size) : 1;
      slope *= scale[i];
    });
    found.rescale_matrix(scale);
    return bound;
  }

  __device__ int verdict(double gain, double last, double pivot, bool is_stuck) const {
    const double goal = pivot > Rules::kWellConditioned ? Rules::kConverged : Rules::kPolished;
    const bool is_fading = gain < Rules::kFading && gain > 0.2 * last && last > 0;
    if (gain < goal || (is_stuck && gain < Rules::kPromise) ||
        (is_fading && last < Rules::kFading)) {
      return Stop::kConverged;
    }
    if (is_fading || is_stuck) return Stop::kStalled;
    return head[Run::kNIter] >= max_iter ? Stop::kMaxIter : Stop::kRunning;
  }

  __device__ __forceinline__ void go_on_scoring(const double (&scale)[N], double steepness,
                                                double gain, bool is_stuck) {
    const bool is_spent = head[Run::kNIter] >= max_iter;
    const bool is_new = head[Run::kPhase] < Phase::kScoring && !is_spent;
    bool settles = false;
    const auto is_far = [&](int i) {
      return deviations >> i & 1 && found.slope(i) * scale[i] > point[i];
    };
    for_each<N>([&](int i) { settles |= is_new && is_far(i); });
    settles = found.sum(int(settles));
    const bool is_kicked = is_new && !settles && head[Run::kPhase] == Phase::kNew && start > 0;
    if (is_kicked || settles || is_stuck || is_spent) head[Run::kGain] = 0;
    for_each<N>([&](int i) {
      if (is_kicked) {
        const bool is_relative = start % 2 == 1 && point[i] != 0;
        found.move[i] = is_relative ? point[i] * expm1(kicks[i])
                                    : kicks[i] * scale[i] * sqrt(max(weight, steepness));
      } else if (settles || is_stuck || is_spent) {
        found.move[i] = settles && is_far(i) ? found.slope(i) * scale[i] : 0;
      }
    });
    const bool is_late = head[Run::kNSlow] >= Rules::kMostSlow || is_stuck || is_spent;
    const bool hands_over = is_late || gain < Rules::kHandOver;
    if (hands_over)
      head[Run::kFullGain] = 0, head[Run::kRadius] = max(head[Run::kRadius], sqrt(unit));
    if (settles) return;
    head[Run::kPhase] = is_kicked ? Phase::kKicked : hands_over ? Phase::kNewton : Phase::kScoring;
  }

  __device__ __forceinline__ void report(const double (&scale)[N], unsigned bound) {
    found.invert(scale, out ? out + triangle_place() : nullptr, [&](int i, double inflation) {
      const bool is_lost = inflation > Rules::kMostInflation;
      trial[i] = bound >> i & 1 ? Reason::kBoundary : is_lost ? Reason::kUnidentified : 0;
    });
  }
};
