// Which work a thread group does. An item is one draw of one row; its place in an array is
// draw * n_rows + row. Points that share a row's parameters count as its draws.

#pragma once

#include "common/philox.cuh"

template <typename Real>
using Quad = Vector<Real, 4>;

// The random numbers of one item.
struct Source {
  Draws draws;
  unsigned step;
  bool mirrored;  // the second of an antithetic pair
  int stratum;    // the component that it must come from, or -1

  __device__ Words words(Index quad, unsigned site) const {
    return draws.words(unsigned(quad), step, site);
  }

  template <typename Real>
  __device__ Quad<Real> noise(Index quad) const {
    Quad<Real> noise = normals<Real>(words(quad, Site::kNormal));
#pragma unroll
    for (int i = 0; i < 4; ++i) noise[i] = mirrored ? -noise[i] : noise[i];
    return noise;
  }
};

// Each row has `n_parts` thread groups, which take its draws in turn, so that neighbouring thread
// groups always touch neighbouring items. Unless `Many`, a row has only its first draw, and all of
// this folds away.
template <bool Many>
struct Items {
#include "gpustats._reparameterised.records:ITEMS"

  __device__ Index n_thread_groups() const { return Many ? n_parts * n_rows : n_rows; }
  __device__ Index row(Index thread_group) const {
    return Many ? thread_group % n_rows : thread_group;
  }
  __device__ Index part(Index thread_group) const { return Many ? thread_group / n_rows : 0; }
  __device__ int n_turns() const { return Many ? int(ceil_div(n_draws, n_parts)) : 1; }

  // In a thread group's last turn there may be no draw left, and then this is past the end.
  __device__ Index item(Index thread_group, int turn) const {
    return thread_group + turn * n_thread_groups();
  }
  __device__ Index count() const { return Many ? n_draws * n_rows : n_rows; }

  // The block's place in the order of the thread groups.
  __device__ Index block() const {
    const unsigned ways = Many ? unsigned(spread) : 1;
    return blockIdx.x % ways * (gridDim.x / ways) + blockIdx.x / ways;
  }

  __device__ Source source(Index item, Uint64 key) const {
    const Draws draws = {key, first_row + row(item)};
    if constexpr (!Many) return {draws, 0, false, -1};
    const unsigned draw = unsigned(first_draw + item / n_rows), cycle = max(int(n_strata), 1);
    const unsigned repeat = draw / cycle, stratum = draw % cycle;
    return {draws, (repeat >> int(antithetic)) * cycle + stratum, antithetic && repeat % 2,
            n_strata ? int(stratum) : -1};
  }
};

// NaN if x is not finite, and otherwise zero.
template <typename Real>
__device__ Real taint(Real x) {
  return 0 * x;
}
