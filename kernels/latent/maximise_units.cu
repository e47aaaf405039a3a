// The M-step of a formula or a choice. It works in place on the points and on the sums.
//
// Launch: a thread for each unit of each run. Reference: _reference.maximisation.

#include "gpustats._latent.records:STEEPEST_FALL"
#include "latent/newton.cuh"

struct Solver {
  enum {
#include "gpustats._latent.records:Solver"
  };
};

struct Form {
  enum {
#include "gpustats._latent.records:Form"
  };
};

__device__ void set_proportions(double* unit, double* counts, int n) {
  double total = 0;
  for (int c = 0; c < n; ++c) total += counts[c] = unit[n + c] > 0 ? max(counts[c], 0.0) : 0;
  if (!(total > kLeastCount)) return;
  for (int c = 0; c < n; ++c) unit[c] = log(unit[n + c] = counts[c] / total);
}

// Row a of the sums is its curvatures, its slope and its squared slope. The factor takes the place
// of the lower triangle, the pivots that of the squares, and the step that of the slopes.
struct Quadratic {
  double* sums;
  const Term& term;
  int n;
  double count, explained = 0, length = kLongestStep;

  __device__ double& at(int a, int b) const { return sums[a * (n + 2) + b]; }
  __device__ double& step(int a) const { return at(a, n); }
  __device__ double& pivot(int a) const { return at(a, n + 1); }

  __device__ int local(int a) const {
    const int rows = 1 + term.n_predictors;
    return a < term.n_linear * rows ? a / rows : a - term.n_linear * term.n_predictors;
  }

  __device__ bool has(Index bits, int a) const {
    return bits >> (term.form == Form::kFormula ? local(a) : 0) & 1;
  }

  __device__ bool is_shape(int a) const {
    return has(term.log_links, a) && local(a) >= term.n_linear;
  }

  __device__ void factorise() const {
    for (int a = 0; a < n; ++a) {
      double rest = at(a, a);
      for (int b = 0; b < a; ++b) {
        double entry = term.solver == Solver::kNormal && a == n - 1 ? 0 : at(a, b);
        for (int c = 0; c < b; ++c) entry -= at(a, c) * at(b, c) * pivot(c);
        at(a, b) = pivot(b) == 0 ? 0 : entry / pivot(b);
        rest -= at(a, b) * entry;
        step(a) -= at(a, b) * step(b);
      }
      pivot(a) = usable_pivot(rest, at(a, a), pivot(a), is_shape(a) ? count / 2 : 0);
    }
  }

  // Also finds the step's length. A slope counts by how far it moves the link.
  __device__ void solve() {
    for (int a = n - 1; a >= 0; --a) {
      const double pull = step(a);
      const bool is_linear = local(a) < term.n_linear;
      const bool moves = pivot(a) > 0 && !(is_shape(a) && is_flat(pull, pivot(a), count));
      const double amount = step(a) = moves ? pull / pivot(a) : 0;
      if (a < n - 1) explained += pull * amount;
      for (int b = a + 1; b < n; ++b) step(a) -= at(b, a) * step(b);
      double own = step(a);
      if (!has(term.log_links | term.logit_links, a)) {
        own = amount * sqrt(pivot(a)) / sqrt(count);
      } else if (is_linear && term.n_predictors) {
        const double intercept = pivot(a - a % (1 + term.n_predictors));
        own = intercept == 0 ? amount : amount * sqrt(pivot(a) / intercept);
      }
      length = max(length, fabs(own));
    }
  }
};

__device__ double log_ratio(double rise) { return log1p(max(rise, kSteepestFall - 1)); }

__global__ void maximise_units(double* points, double* sums, Index n_runs, Index point_size,
                               Index n_sums, Term term) {
  const Index n_units = term.n_classes * term.n_columns, i = global_thread_index();
  if (i >= n_runs * n_units) return;
  double* unit =
      points + i / n_units * point_size + term.first_value + i % n_units * term.unit_size;
  double* own = sums + i / n_units * n_sums + term.first_sum + i % n_units * term.unit_sums;
  if (term.solver == Solver::kCounts) return set_proportions(unit, own, term.width);

  const int n = term.n_local + term.n_linear * term.n_predictors;
  Quadratic found{own, term, n, own[n * (n + 2)]};
  const bool is_collapsed = own[n * (n + 2) + 1] / found.count > unit[term.unit_size - 1];
  if (is_collapsed || !(found.count > kLeastCount)) return;
  const double last_slope = found.step(n - 1);
  found.factorise();
  found.solve();

  double& last = found.step(n - 1);
  if (term.solver == Solver::kRate) {
    last = log_ratio(last);
  } else if (term.solver == Solver::kShare) {
    last = log_ratio(last / (1 + exp(unit[0]))) - log_ratio(-last / (1 + exp(-unit[0])));
  } else if (term.solver != Solver::kNewton && found.pivot(n - 1) > 0) {
    last = log_ratio((last_slope - found.explained) / found.count);
    last /= term.solver == Solver::kMean ? 1 : 2;
  }
  const double scale = term.solver == Solver::kNewton ? kLongestStep / found.length : 1;
  for (int a = 0; a < n; ++a) unit[a] += scale * found.step(a);
}
