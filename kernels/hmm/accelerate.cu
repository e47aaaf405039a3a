// Follows a pass and an M-step from a trial point: judges that point, and puts the next in its
// place.
//
// A run whose M-step was declined stops as "running", and the host takes it on.
// Launch: a block per model. Reference: _fitting.acceleration.accelerate, on hmm._surface.

#include "fitting/acceleration.cuh"
#include "fitting/coordinates.cuh"
#include "hmm/counts.cuh"

enum Stop : Index {
#include "gpustats._fitting.stopping:Stop"
};

// One model among `count`, whose parameters lie as hmm._cuda.sections describes.
struct Point {
  enum { kInitial, kTransition, kTable, kMeans, kCovariances, kFactors, kWhiteners, kSections };
  double* sections[kSections];

  __device__ Point(double* all, const Index (&sizes)[kSections], Index count = 1, Index model = 0) {
#pragma unroll
    for (int i = 0; i < kSections; ++i)
      sections[i] = all + model * sizes[i], all += count * sizes[i];
  }
};

// The three tables' coordinates come in turn, and then any Gaussians'.
struct Chart {
  Places tables[3];  // The last is the emission's probabilities, rates or weights, or is empty.
  bool are_rates;
  GaussianRule rule;

  __device__ void find_step(const Point& origin, const Point& next, const double* counts,
                            double* direction, double* information) const {
#pragma unroll 1
    for (int i = 0; i <= Point::kTable; ++i) {
      const Places places = tables[i];
      const double *old = origin.sections[i], *found = next.sections[i];
      const auto count = [&](Index row, Index column) { return counts[places.of(row, column)]; };
      if (i == Point::kTable && are_rates) {
        for_entries(places.n_rows, places.n_columns, [&](Index row, Index column) {
          const Index at = row * places.n_columns + column;
          direction[at] = rate_direction(old[at], found[at]);
          information[at] = count(row, column) * old[at];
        });
      } else {
        Proportions{old, places.n_rows, places.n_columns}.find_step(found, count, direction,
                                                                    information);
      }
      direction += places.size(), information += places.size();
    }
    if (!rule.n_dims) return;
    const auto count = [&](Index g) { return counts[rule.place_of(g, 0)]; };
    gaussians(origin).find_step(gaussians(next), count, rule.fixed_covariances, direction,
                                information);
  }

  // What is fixed is not written.
  __device__ void go(const Point& origin, const double* move, const Point& moved) const {
#pragma unroll 1
    for (int i = 0; i <= Point::kTable; move += tables[i++].size()) {
      const double* old = origin.sections[i];
      if (tables[i].fixed) continue;
      if (i == Point::kTable && are_rates) {
        for_entries(tables[i].size(), 1, [&](Index at, Index) {
          moved.sections[i][at] = old[at] * square(1 + move[at] / 2);
        });
      } else {
        Proportions{old, tables[i].n_rows, tables[i].n_columns}.go(move, moved.sections[i]);
      }
    }
    if (rule.n_dims) gaussians(origin).go(move, rule.fixed_covariances, gaussians(moved));
  }

 private:
  __device__ Gaussians gaussians(const Point& point) const {
    double* const* own = point.sections + Point::kMeans;
    return {rule.n_gaussians(),
            rule.n_dims,
            bool(rule.diagonal),
            bool(rule.spherical),
            rule.sharing,
            own[0],
            own[1],
            own[2],
            own[3]};
  }
};

__global__ void __launch_bounds__(512)
    accelerate(const double* __restrict__ counts,  // (models, width), from the trial points
               unsigned char* moving,  // whether the M-step was taken; then whether the run goes on
               Index n_models, Index width,
               double* parameters,  // where the M-step has led
               double* history,     // (models, history_width)
               Climb* climbs, double* vectors, double* points_reached, double* points_following,
               double* points_tried, Index history_width, Index n_coordinates, Index most_passes,
               Places initial, Places transition, Places table, Index are_rates,
               GaussianRule rule) {
  const Index model = blockIdx.x;
  Climber run(climbs[model], vectors, model, n_coordinates);
  const double value = counts[model * width];
  const bool declined = !moving[model] || !isfinite(value);
  __syncthreads();  // All have read what the first thread may now change.
  if (run.stop != kInterrupted) return;
  if (declined) {
    if (threadIdx.x == 0) climbs[model].stop = kRunning, moving[model] = 0;
    return;
  }

  const Index matrices = rule.n_dims ? rule.n_matrices() * rule.matrix_size() : 0;
  const Index sizes[] = {
      initial.size(), transition.size(), table.size(), rule.n_gaussians() * rule.n_dims,
      matrices,       matrices,          matrices};
  const Index first = model * (sizes[0] + sizes[1] + sizes[2] + sizes[3] + 3 * matrices);
  const Point current(parameters, sizes, n_models, model), tried(points_tried + first, sizes);
  const Point reached(points_reached + first, sizes), following(points_following + first, sizes);
  const auto copy = [&](const Point& source, const Point& target) {
#pragma unroll 1
    for (int i = 0; i < Point::kSections; ++i) {
#pragma unroll 1
      for (Index at = threadIdx.x; at < sizes[i]; at += blockDim.x) {
        target.sections[i][at] = source.sections[i][at];
      }
    }
    __syncthreads();
  };

  const Chart chart = {{initial, transition, table}, bool(are_rates), rule};
  chart.find_step(tried, current, counts + model * width, run.found_direction,
                  run.found_information);
  if (run.judge(value, run.rounding + 1e-14 * fabs(value))) {
    copy(tried, reached);
    copy(current, following);
  }
  const bool converged = run.aim();
  if (converged || run.n_passes >= most_passes) {
    run.stop = converged ? kConverged : kMaxIter;
  } else {
    run.propose();
    run.plain ? copy(following, current) : chart.go(reached, run.move, current);
    copy(current, tried);
  }
  if (threadIdx.x > 0) return;
  history[model * history_width + run.n_passes - 1] = run.value;
  climbs[model] = run, moving[model] = run.stop == kInterrupted;
}
