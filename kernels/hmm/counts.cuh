// Where a model's row of counts has what its M-step needs. Reference: hmm._records.Counts.

#pragma once

#include "common/linalg.cuh"

// Of a table of probabilities or rates.
struct Places {
#include "gpustats.hmm._records:PLACES"

  __device__ Index size() const { return n_rows * n_columns; }
  __device__ Index of(Index row, Index column) const {
    return first + row * row_step + column * column_step;
  }
};

struct GaussianRule {
#include "gpustats.hmm._records:GAUSSIAN_RULE"

  __device__ Index n_gaussians() const { return n_states * n_mixed; }
  __device__ Index n_matrices() const { return n_gaussians() / sharing; }
  __device__ Index matrix_size() const { return diagonal ? n_dims : n_dims * n_dims; }

  // The place of one of Gaussian g's moments. The first is its count.
  __device__ Index place_of(Index g, Index entry) const {
    const Index n_moments = diagonal ? 1 + 2 * n_dims : triangle_index(n_dims + 1, Index(0));
    return 1 + n_states * (1 + n_states + g % n_mixed * n_moments + entry) + g / n_mixed;
  }
};
