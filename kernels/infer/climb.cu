// Searches for a maximum, each for up to `budget` passes over its member's rows. A later launch
// goes on with those that are left, packed together so that a slow one holds up no warp of others.
// `Model` has the stages Scoring and Newton, kChannels, kHasPrior and is_deviation(i).
//
// Launch: a thread for each run, or a warp whose lanes share the rows and all take the same steps.
// Reference, where the method is described: infer._reference.search.

#include "infer/runs.cuh"
#include "infer/step.cuh"

template <typename Model>
struct Climber {
  static constexpr int N = Model::Newton::kFree, kTotals = Model::Newton::kWidth;
  static constexpr int kTrial = Run::kPoint + N, kTriangle = kTrial + N;
  static constexpr int kWidth = kTriangle + Step<N>::kTriangle;

  double head[Run::kPoint], point[N], trial[N], bend[N];
  double unit, weight;
  const double *low, *high, *kicks;
  double* out;  // null for the lanes that do not write
  Index start, max_iter;

  __device__ __forceinline__ void begin(const double* survey, const double* values) {
    for_each<Run::kPoint>([&](int j) { head[j] = 0; });
    for_each<N>([&](int i) { point[i] = trial[i] = values[Model::Newton::free(i)], bend[i] = 0; });
    head[Run::kValue] = survey[Survey::kLikelihood] + survey[Survey::kPrior];
    const double n_values = survey[Survey::kNRows] * Model::kChannels;
    if (n_values < (Model::kHasPrior ? 1 : N) || isnan(head[Run::kValue])) {
      head[Run::kStop] = Stop::kFailed;
    }
    if (out) for_each<Step<N>::kTriangle>([&](int j) { out[kTriangle + j] = 0; });
  }

  __device__ __forceinline__ void load(const double* run) {
    for_each<Run::kPoint>([&](int j) { head[j] = run[j]; });
    for_each<N>([&](int i) {
      point[i] = run[Run::kPoint + i], trial[i] = run[kTrial + i], bend[i] = run[kTriangle + i];
    });
  }

  __device__ __forceinline__ void store() const {
    if (!out) return;
    for_each<Run::kPoint>([&](int j) { out[j] = head[j]; });
    for_each<N>([&](int i) {
      out[Run::kPoint + i] = head[Run::kStop] == Stop::kFailed ? not_a_number<double>() : point[i];
      out[kTrial + i] = trial[i];
      if (head[Run::kStop] != Stop::kConverged) out[kTriangle + i] = bend[i];
    });
  }

  // Moves to the trial if it is no worse, and says whether it did.
  __device__ __forceinline__ bool judge(const double (&totals)[kTotals]) {
    double sum = 0;
    for_each<kTotals>([&](int j) { sum += fabs(totals[j]); });
    const double rise = totals[0] - head[Run::kValue], gain = head[Run::kGain];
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
    if (kept) head[Run::kValue] = totals[0];
    if (!kept) head[Run::kFullGain] = 0;
    for_each<N>([&](int i) { point[i] = trial[i] = kept ? trial[i] : point[i]; });
    return kept;
  }

  // From the point, to a trial or to the end.
  template <bool Exact>
  __device__ __forceinline__ void step(double (&totals)[kTotals]) {
    double *slopes = totals + 1, *matrix = slopes + N, scale[N], steepness = 0;
    const unsigned bound = rescale(slopes, matrix, scale);
    for_each<N>([&](int i) { steepness += square(slopes[i]); });
    if (head[Run::kPhase] < Phase::kScoring) {
      head[Run::kRadius] = Rules::kFirstRadius * sqrt(steepness + unit);
    }

    Step<N> found;
    const double last = head[Run::kFullGain] / unit;
    double damping = Rules::kRidge, whole_gain = 0, pivot = 0;
#pragma unroll 1
    for (int attempt = 0;; ++attempt) {
      found.solve(matrix, slopes, damping);
      if (attempt == 0) whole_gain = found.gain, pivot = found.least_pivot();
      head[Run::kFullGain] = attempt == 0 ? whole_gain : 0;
      if (found.length <= 1.2 * head[Run::kRadius] || attempt == Rules::kMostDampings) break;
      damping = found.next_damping(damping, head[Run::kRadius]);
    }
    head[Run::kGain] = found.gain, head[Run::kLength] = found.length;
    const bool is_lost = found.gain < rounding() && found.length > 0.8 * head[Run::kRadius];
    const bool is_stuck = is_lost || !(found.gain > 1e-12 * min(whole_gain, unit));
    for_each<N>([&](int i) { found.move[i] *= scale[i]; });

    if constexpr (Exact) {
      head[Run::kStop] = verdict(whole_gain / unit, last, pivot, is_stuck);
      if (head[Run::kStop] == Stop::kConverged) {
        if (damping != Rules::kRidge) found.solve(matrix, slopes, Rules::kRidge);
        return report(found, scale, bound);
      }
    } else {
      go_on_scoring(slopes, scale, steepness, whole_gain / unit, is_stuck, found.move);
    }
    for_each<N>([&](int i) {
      const double least = Rules::kReach * (low[i] - point[i]);
      trial[i] = point[i] + min(max(found.move[i], least), Rules::kReach * (high[i] - point[i]));
    });
  }

 private:
  __device__ double rounding() const { return 0x1p-46 * (fabs(head[Run::kValue]) + unit); }

  // Adds the bounds' pull, and scales by the diagonal. Returns a bit for each entry that is held.
  __device__ __forceinline__ unsigned rescale(double* slopes, double* matrix, double (&scale)[N]) {
    unsigned bound = 0;
    const double memory = head[Run::kPhase] == Phase::kScoring ? Rules::kMemory : 0;
    for_each<N>([&](int i) {
      double& diagonal = matrix[triangle_index(i, i)];
      const double room = slopes[i] > 0 ? high[i] - point[i] : point[i] - low[i];
      double pull = 0;
      if (slopes[i] != 0 && !isinf(room)) {
        pull = fabs(slopes[i]) * room < Rules::kOnABound ? 1e300 : fabs(slopes[i]) / room;
      }
      bend[i] = max(fabs(diagonal), memory * bend[i]);
      diagonal += pull;
      bound |= unsigned(pull > bend[i]) << i;
      const double size = bend[i] + pull > 0 ? bend[i] + pull : square(slopes[i]);
      scale[i] = size > 0 ? rsqrt(size) : 1;
      slopes[i] *= scale[i];
      for_each<N>([&](int j) {
        if (j <= i)
          matrix[triangle_index(i, j)] = matrix[triangle_index(i, j)] * scale[i] * scale[j];
      });
    });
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

  __device__ __forceinline__ void go_on_scoring(const double* slopes, const double (&scale)[N],
                                                double steepness, double gain, bool is_stuck,
                                                double (&move)[N]) {
    const bool is_spent = head[Run::kNIter] >= max_iter;
    const bool is_new = head[Run::kPhase] < Phase::kScoring && !is_spent;
    bool settles = false;
    const auto is_far = [&](int i) {
      return Model::is_deviation(i) && slopes[i] * scale[i] > point[i];
    };
    for_each<N>([&](int i) { settles |= is_new && is_far(i); });
    const bool is_kicked = is_new && !settles && head[Run::kPhase] == Phase::kNew && start > 0;
    if (is_kicked || settles || is_stuck || is_spent) head[Run::kGain] = 0;
    for_each<N>([&](int i) {
      if (is_kicked) {
        const bool is_relative = start % 2 == 1 && point[i] != 0;
        move[i] = is_relative ? point[i] * expm1(kicks[i])
                              : kicks[i] * scale[i] * sqrt(max(weight, steepness));
      } else if (settles || is_stuck || is_spent) {
        move[i] = settles && is_far(i) ? slopes[i] * scale[i] : 0;
      }
    });
    const bool is_late = head[Run::kNSlow] >= Rules::kMostSlow || is_stuck || is_spent;
    const bool hands_over = is_late || gain < Rules::kHandOver;
    if (hands_over)
      head[Run::kFullGain] = 0, head[Run::kRadius] = max(head[Run::kRadius], sqrt(unit));
    if (settles) return;
    head[Run::kPhase] = is_kicked ? Phase::kKicked : hands_over ? Phase::kNewton : Phase::kScoring;
  }

  __device__ __forceinline__ void report(Step<N>& whole, const double (&scale)[N], unsigned bound) {
    whole.invert([&](int i, int j, double entry) {
      if (out) out[kTriangle + triangle_index(i, j)] = entry * scale[i] * scale[j];
      if (i != j) return;
      const bool is_lost = entry > Rules::kMostInflation;
      trial[i] = bound >> i & 1 ? Reason::kBoundary : is_lost ? Reason::kUnidentified : 0;
    });
  }
};

template <typename Model, int Lanes>
__global__ void climb(
    Members members,
    const double* __restrict__ survey,  // (members, Survey)
    const double* __restrict__ table,   // (2 + n_starts, N): bounds, then kicks
    double* runs,                       // (members, n_starts, kWidth)
    Search search,
    const Uint64* __restrict__ waiting,  // (n_runs,); null at the first launch
    Uint64* left,  // their number, which starts at 0, and then the runs that go on
    Index n_runs, Index budget) {
  using Own = Climber<Model>;
  const Index task = global_thread_index() / Lanes;
  if (task >= n_runs) return;
  const Index number = waiting ? waiting[task] : task, owner = number / search.n_starts;
  double* row = runs + number * Own::kWidth;
  const Member<Model::Newton::kArrays> member(members, owner);
  survey += owner * Survey::kCount;

  Own run;
  run.unit = unit_of(survey, Model::kHasPrior), run.weight = survey[Survey::kWeight];
  run.start = number % search.n_starts, run.max_iter = search.max_iter;
  run.low = table, run.high = table + Own::N, run.kicks = table + (2 + run.start) * Own::N;
  run.out = threadIdx.x % Lanes == 0 ? row : nullptr;
  waiting ? run.load(row) : run.begin(survey, member.values);
  sync_lanes<Lanes>();

  // The threads of a warp meet again between the two loops, so each pass is the same code for all.
  const auto goes_on = [&] { return run.head[Run::kStop] == Stop::kRunning && budget-- > 0; };
  double totals[Own::kTotals];
  while (run.head[Run::kPhase] != Phase::kNewton && goes_on()) {
    member.template sum<typename Model::Scoring, Lanes>(run.trial, 0, 0, member.n_rows, true,
                                                        totals);
    if (run.judge(totals)) run.template step<false>(totals);
  }
  while (goes_on()) {
    member.template sum<typename Model::Newton, Lanes>(run.trial, 0, 0, member.n_rows, true,
                                                       totals);
    if (run.judge(totals)) run.template step<true>(totals);
  }
  run.store();
  if (run.out && run.head[Run::kStop] == Stop::kRunning) left[1 + atomicAdd(left, 1ull)] = number;
}
