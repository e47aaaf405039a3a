// Local coordinates about a mixture: its weights', then its Gaussians'.
//
// The whole block calls these. Reference: mixture._surface, and ParameterLayout.pack.

#pragma once

#include "fitting/coordinates.cuh"
#include "mixture/records.cuh"

struct Coordinates {
  Mixture origin;

  // EM's direction from the origin to `next`, and the information in each coordinate.
  __device__ void find_step(const Mixture& next, double weight, double* direction,
                            double* information) const {
    const Index n = origin.n_components;
    const auto count = [&](Index k) { return weight * exp(next.log_weight(k)); };
    const auto in_row = [&](Index, Index k) { return count(k); };
    weights().find_step(&next.log_weight(0), in_row, direction, information);
    gaussians(origin).find_step(gaussians(next), count, false, direction + n, information + n);
  }

  // About how many rows times directions would owe their variance to a floor of these `units`.
  __device__ double on_the_floor(const double* units, const double* information) const {
    const Index n = origin.n_dims;
    const double* counts = information + origin.n_components;
    double total = 0;
    for_entries(origin.n_components, n, [&](Index k, Index j) {
      const auto entry = [&](Index i) { return square(origin.whitener(k)[i * n + j]); };
      const double precision =
          origin.diagonal ? square(origin.whitener(k)[j]) : sum_of(j, n, entry);
      total += counts[k * n + j] * precision * (units ? units[j] : 1);
    });
    return block_reduce(total, Sum());
  }

  // Writes the mixture at `move`, all but its frame.
  __device__ void go(const double* move, const Mixture& moved) const {
    weights().go(move, &moved.log_weight(0));
    gaussians(origin).go(move + origin.n_components, false, gaussians(moved));
    double shift = 0;
    for_entries(origin.n_components, 1, [&](Index k, Index) {
      const Index n = origin.n_dims, stride = origin.diagonal ? 1 : n + 1;
      const double log_peak =
          sum_of(0, n, [&](Index i) { return log(moved.whitener(k)[i * stride]) - 0.5 * kLog2Pi; });
      const double weight = exp(moved.log_weight(k));
      moved.offset(k) = moved.log_weight(k) + log_peak;
      shift += weight > 0 ? weight * moved.offset(k) : 0;
    });
    shift = block_reduce(shift, Sum());
    if (threadIdx.x == 0) moved.shift() = shift;
    for_entries(origin.n_components, 1, [&](Index k, Index) { moved.offset(k) -= shift; });
  }

 private:
  __device__ Proportions weights() const { return {&origin.log_weight(0), 1, origin.n_components}; }

  __device__ static Gaussians gaussians(const Mixture& of) {
    const Index sharing = of.tied() ? of.n_components : 1;
    return {of.n_components,          of.n_dims,    bool(of.diagonal),
            of.diagonal && of.pooled, sharing,      of.mean(0),
            of.covariance(0),         of.factor(0), of.whitener(0)};
  }
};
