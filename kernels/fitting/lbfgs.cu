// One evaluation's worth of L-BFGS with bounds, which minimises minus a log-likelihood.
// _fitting/lbfgs/_records.py says how the variables stand for a row of parameters.
//
// A trial point is taken if it gains enough, and a new direction is then aimed from the variables
// that no bound blocks. Else the step shrinks. So every run wants just one evaluation at a time,
// wherever it is in its search, and all of them can be evaluated together.
//
// Launch: a thread per run. Reference: _fitting.lbfgs._reference.advance.

#include "common/base.cuh"
#include "gpustats._fitting.lbfgs._records:LONGEST_STEP"
#include "gpustats._fitting.lbfgs._records:MEMORY"
#include "gpustats._fitting.lbfgs._records:MOST_SETBACKS"
#include "gpustats._fitting.lbfgs._records:SCALE"
#include "gpustats._fitting.lbfgs._records:SMALL_PROMISE"

enum Stop : unsigned char {
#include "gpustats._fitting.stopping:Stop"
};

struct Scalars {
#include "gpustats._fitting.lbfgs._records:SCALARS"
};

struct StoppingRule {
#include "gpustats._fitting.lbfgs._records:StoppingRule"
};

struct Variable {
#include "gpustats._fitting.lbfgs._records:VARIABLE"
};

struct Run : Scalars {
  const Variable* free;
  int n;
  double *trial, *point, *lower, *upper, *slope, *direction, *steps, *changes;

  __device__ Run(const Scalars& scalars, double* vectors, const Variable* free, int n)
      : Scalars(scalars),
        free(free),
        n(n),
        trial(vectors),
        point(trial + n),
        lower(point + n),
        upper(lower + n),
        slope(upper + n),
        direction(slope + n),
        steps(direction + n),
        changes(steps + kMemory * n) {}

  template <typename Term>
  __device__ double sum(Term term) const {
    double total = 0;
#pragma unroll 1
    for (int i = 0; i < n; ++i) total += term(i);
    return total;
  }

  __device__ double step(int i) const { return trial[i] - point[i]; }
  __device__ bool blocked(int i, double way) const {
    return way > 0 ? point[i] >= upper[i] : point[i] <= lower[i];
  }

  // The dot product over the variables that are free to go downhill.
  __device__ double dot(const double* a, const double* b) const {
    return sum([&](int i) { return blocked(i, -slope[i]) ? 0 : a[i] * b[i]; });
  }

  __device__ void turn(double amount, const double* along) const {
    for (int i = 0; i < n; ++i) direction[i] += blocked(i, -slope[i]) ? 0 : amount * along[i];
  }

  __device__ double largest_of_direction(bool only_logs) const {
    double largest = 0;
    for (int i = 0; i < n; ++i) {
      if (free[i].power || !only_logs) largest = max(largest, fabs(direction[i]));
    }
    return largest;
  }

  template <typename Slope>
  __device__ void remember(Slope found) {
    const auto change = [&](int i) { return found(i) - slope[i]; };
    const double sizes = sqrt(sum([&](int i) { return square(step(i)); }) *
                              sum([&](int i) { return square(change(i)); }));
    if (!(sum([&](int i) { return step(i) * change(i); }) > 1e-10 * sizes)) return;
    const int first = int(n_pairs++) % kMemory * n;
    for (int i = 0; i < n; ++i) steps[first + i] = step(i), changes[first + i] = change(i);
  }

  // To the minimum of a parabola, and no further than a bound that the last step ran into.
  __device__ void retreat(bool finite, double descent, double gain) {
    const double shrink = finite && descent < 0 ? 0.5 * descent / (gain + descent) : 0.25;
    double reach = infinity<double>();
    for (int i = 0; i < n; ++i) {
      if (direction[i] == 0) continue;
      reach = min(reach, ((direction[i] > 0 ? upper : lower)[i] - point[i]) / direction[i]);
    }
    const double shorter = length * min(max(shrink, 0.1), 0.5);
    length = reach < 0.999 * length ? min(shorter, 1.000001 * reach) : shorter;
  }

  // The two-loop recursion. Returns the largest slope that no bound blocks.
  __device__ double aim() {
    for (int i = 0; i < n; ++i) direction[i] = blocked(i, -slope[i]) ? 0 : -slope[i];
    const double steepest = largest_of_direction(false);
    const int kept = min(int(n_pairs), kMemory);
    const auto slot = [&](int age) { return (int(n_pairs) - 1 - age) % kMemory * n; };
    double inverses[kMemory], amounts[kMemory], ratio = 0;
#pragma unroll 1
    for (int age = 0; age < kept; ++age) {
      const double *own = steps + slot(age), *change = changes + slot(age);
      const double curvature = dot(own, change);
      inverses[age] = curvature > 0 ? 1 / curvature : 0;
      if (curvature > 0 && ratio == 0) ratio = curvature / dot(change, change);
      amounts[age] = inverses[age] * dot(own, direction);
      turn(-amounts[age], change);
    }
    for (int i = 0; i < n; ++i) direction[i] *= ratio > 0 ? ratio : 1 / max(steepest, 1.0);
#pragma unroll 1
    for (int age = kept - 1; age >= 0; --age) {
      turn(amounts[age] - inverses[age] * dot(changes + slot(age), direction), steps + slot(age));
    }
    for (int i = 0; i < n; ++i) direction[i] *= !blocked(i, direction[i]);

    if (ratio > 0 || n_iter == 0) promise = -sum([&](int i) { return slope[i] * direction[i]; });
    setbacks = 0;
    length = min(stretch, kLongestStep / largest_of_direction(true));
    return steepest;
  }

  template <typename Slope>
  __device__ Stop judge(double found_loss, Slope found, const StoppingRule& rule) {
    const bool first = isnan(loss), finite = isfinite(found_loss + sum(found));
    if (first && !finite) return kFailed;
    const double descent = sum([&](int i) { return slope[i] * step(i); }), gain = loss - found_loss;
    const double resolution = rule.resolution * max(fabs(loss), n_points);

    if (finite && (first || gain >= -1e-4 * min(descent, 0.0))) {
      if (!first) remember(found), ++n_iter;
      // A step that ends as steeply as it began was too short.
      const bool steep = sum([&](int i) { return found(i) * step(i); }) < 0.9 * descent;
      stretch = !first && setbacks == 0 && steep ? 4 * length : 1;
      loss = found_loss;
      for (int i = 0; i < n; ++i) point[i] = trial[i], slope[i] = found(i);
      if (aim() <= rule.tol) return kConverged;
      const double left = -sum([&](int i) { return slope[i] * direction[i]; });
      const double slight = max(resolution, rule.least_gain);
      if (!first && gain <= slight && left <= min(slight, kSmallPromise)) return kConverged;
      return n_iter >= rule.max_iter ? kMaxIter : kRunning;
    }
    stretch = 1;
    if (++setbacks < kMostSetbacks && fabs(descent) > resolution) {
      retreat(finite, descent, gain);
      return kRunning;
    }
    if (promise <= kSmallPromise) return kConverged;
    if (n_pairs == 0) return kStalled;
    n_pairs = 0;
    aim();
    return kRunning;
  }
};

__global__ void advance(double* vectors,  // (runs, 6 + 2 * kMemory, n_free)
                        Scalars* scalars, unsigned char* stops,
                        double* rows,  // (runs, width)
                        const Variable* __restrict__ free,
                        double* history,                   // (steps, runs)
                        const double* __restrict__ found,  // (runs, width): value and gradient
                        Index n_runs, Index n_free, Index width, StoppingRule rule) {
  const Index at = global_thread_index();
  if (at >= n_runs || stops[at] != kRunning) return;
  rows += at * width, found += at * width;
  Run run(scalars[at], vectors + at * (6 + 2 * kMemory) * n_free, free, n_free);
  const double unit = 1 / rows[kScale];
  const auto slope = [&](int i) { return -found[free[i].place] * (free[i].power ? 1 : unit); };
  stops[at] = run.judge(-found[kScale], slope, rule);
  scalars[at] = run;
  history[Index(run.n_iter) * n_runs + at] = -run.loss;
  for (int i = 0; i < n_free; ++i) {
    const double next = run.point[i] + run.length * run.direction[i];
    const double trial = run.trial[i] = min(max(next, run.lower[i]), run.upper[i]);
    rows[free[i].place] = free[i].power ? exp(free[i].power * trial) : trial * unit;
  }
}
