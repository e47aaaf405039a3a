// What every kernel of a pass is given. gpustats/_latent/records.py describes the records.

#pragma once

#include "common/warp.cuh"

struct Term {
#include "gpustats._latent.records:Term"
};

struct Span {
#include "gpustats._latent.records:SPAN"
};

struct Layout {
#include "gpustats._latent.records:Layout"
};

struct Counted {
  enum {
#include "gpustats._latent.records:Counted"
  };
};

// `work` is (columns, n_work_rows), `points` (., point_size) and `prepared` (., n_prepared).
#define PASS_PARAMETERS                                                                        \
  const double *__restrict__ table, const double *__restrict__ weights,                        \
      const double *__restrict__ points, const double *__restrict__ prepared,                  \
      double *__restrict__ work, const Span *__restrict__ spans, Index n_spans, Layout layout, \
      Term term

// The last span whose field is no greater than `value`.
template <Index Span::* Field>
__device__ Index find_span(const Span* spans, Index n_spans, Index value) {
  Index low = 0, high = n_spans;
  while (high - low > 1) {
    const Index middle = (low + high) / 2;
    (spans[middle].*Field <= value ? low : high) = middle;
  }
  return low;
}

// One row of a table whose columns are stored one after another.
template <typename T>
struct Cells {
  T* first;
  Index stride;

  __device__ T& operator[](Index column) const { return first[column * stride]; }
  __device__ Cells from(Index column) const { return {first + column * stride, stride}; }
};

// One row of a span: its data, its work, and the numbers of its point.
struct Row {
  Cells<const double> data;
  Cells<double> work;
  const double *weights, *point, *prepared;

  __device__ Row after(Index steps) const {
    return {{data.first + steps, data.stride},
            {work.first + steps, work.stride},
            weights ? weights + steps : nullptr,
            point,
            prepared};
  }

  __device__ double weight() const { return weights ? *weights : 1.0; }

  __device__ const double* unit(const Term& term, Index number) const {
    return point + term.first_value + number * term.unit_size;
  }

  __device__ const double* derived(const Term& term, Index number) const {
    return prepared + term.first_prepared + number * term.unit_prepared;
  }
};

#define FIRST_ROW_OF(span)                                                                     \
  Row {                                                                                        \
    {table + (span).first_row, layout.n_table_rows},                                           \
        {work + (span).first_work, layout.n_work_rows},                                        \
        weights ? weights + (span).first_weight : nullptr,                                     \
        points + (span).point * layout.point_size, prepared + (span).point * layout.n_prepared \
  }

// The rows of one part of a span.
struct Part {
  Index span, start, stop;

  __device__ Part(const Span* spans, Index n_spans, Index number)
      : span(find_span<&Span::first_part>(spans, n_spans, number)) {
    start = (number - spans[span].first_part) * spans[span].part_rows;
    stop = min(start + spans[span].part_rows, spans[span].n_rows);
  }
};

// 1, and then a row's P predictors less their centres.
template <int P>
struct Design {
  double values[1 + P];

  __device__ Design(Cells<const double> predictors, const double* centres) {
    values[0] = 1;
#pragma unroll
    for (int p = 0; p < P; ++p) values[1 + p] = predictors[p] - centres[p];
  }

  __device__ Design(const Row& row, const Term& term)
      : Design(row.data.from(term.first_predictor), row.unit(term, 0) + term.first_centre) {}

  // The predictors' share of a linear function, whose coefficients begin with the intercept.
  __device__ double rise(const double* coefficients, int stride = 1) const {
    double total = 0;
#pragma unroll
    for (int p = 1; p <= P; ++p) total += values[p] * coefficients[p * stride];
    return total;
  }
};

// The first term of a pass writes the classes' log densities, and so does a background's.
__device__ inline void add_log_density(const Row& row, const Term& term, Index k, double value) {
  double& cell = row.work[1 + term.first_class + k];
  cell = term.first_column ? cell + value : value;
}

// values[i], with no array in local memory.
template <int N>
__device__ double pick(const double (&values)[N], int i) {
  double found = values[0];
#pragma unroll
  for (int j = 1; j < N; ++j) found = i == j ? values[j] : found;
  return found;
}
