// One unit of a formula or a choice, by one thread. Reference: _latent.newton.Quadratic.

#pragma once

#include "latent/newton.cuh"

struct Solver {
  enum {
#include "gpustats._latent.records:Solver"
  };
};

// From amounts that are in proportion to the n probabilities. They may be those themselves.
__device__ inline void set_probabilities(double* unit, const double* amounts, int n) {
  double total = 0;
  for (int c = 0; c < n; ++c) total += amounts[c];
  if (!(total > kLeastCount)) return;
  for (int c = 0; c < n; ++c) unit[c] = log(unit[n + c] = amounts[c] / total);
}

// Row a of the sums is its curvatures, its slope and its squared slope. The factor takes the place
// of the lower triangle, and the pivots that of the squares. The slopes become the pulls, and then
// the step.
struct Quadratic {
  double* sums;
  const Term& term;
  int n;
  double count;

  __device__ Quadratic(double* sums, const Term& term)
      : sums(sums),
        term(term),
        n(term.n_local + term.n_linear * term.n_predictors),
        count(sums[n * (n + 2)]) {}

  __device__ double& step(int a) const { return at(a, n); }
  __device__ double& pivot(int a) const { return at(a, n + 1); }

  // Whether the unit has no rows, or its density has reached its ceiling.
  __device__ bool is_still(const double* unit) const {
    return sums[n * (n + 2) + 1] / count > unit[term.unit_size - 1] || !(count > kLeastCount);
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

  // For as long as `step` is the pull.
  __device__ bool moves(int a) const {
    return pivot(a) > 0 && !(is_shape(a) && is_flat(step(a), pivot(a), count));
  }

  // Finds the step that takes `amount_of(a)` of each independent direction, and returns the share
  // of it that is not too long. A slope counts by how far it moves the link. A local with no log or
  // logit counts by its deviations, or not at all.
  template <typename Amount>
  __device__ double solve(Amount amount_of, bool counts_deviations) const {
    double length = kLongestStep;
    for (int a = n - 1; a >= 0; --a) {
      const double amount = step(a) = amount_of(a);
      for (int b = a + 1; b < n; ++b) step(a) -= at(b, a) * step(b);
      double own = step(a);
      if (!has(term.log_links | term.logit_links, a)) {
        own = counts_deviations ? amount * sqrt(pivot(a)) / sqrt(count) : 0;
      } else if (local(a) < term.n_linear && term.n_predictors) {
        const double intercept = pivot(a - a % (1 + term.n_predictors));
        own = intercept == 0 ? amount : amount * sqrt(pivot(a) / intercept);
      }
      length = max(length, fabs(own));
    }
    return kLongestStep / length;
  }

 private:
  __device__ double& at(int a, int b) const { return sums[a * (n + 2) + b]; }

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
};
