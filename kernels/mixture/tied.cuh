// A tied covariance of up to 64 columns, in float64. Measured from the mixture's centre, a row is
// whitened once and has one outer product, and each component adds only terms that are linear in
// it. Those terms cancel if the means are far apart, and then the kernels of narrow.cuh take the
// member.

#pragma once

#include "mixture/narrow.cuh"

// What tabulate_tied works out for one member. With d = mean - centre and the precision P, the
// squared distance of z = x - centre is z' P z + slope . z + reach.
struct TiedTable {
  double* values;
  int n_dims;

  __device__ TiedTable(double* all, Index position, const ParameterLayout& layout)
      : values(all + position * (layout.n_components + 1) * (layout.n_dims + 1)),
        n_dims(layout.n_dims) {}

  __device__ double* centre() const { return values; }
  __device__ double* slope(Index k) const { return values + (k + 1) * (n_dims + 1); }  // -2 P d
  __device__ double& reach(Index k) const { return slope(k)[n_dims]; }                 // d' P d
};
