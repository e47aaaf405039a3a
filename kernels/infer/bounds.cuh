// The map from the whole line onto an interval. Reference: infer._bounds.

#pragma once

#include "common/base.cuh"

struct Constrained {
  double value, slope, log_slope_slope;
};

__device__ inline Constrained constrain(double free, double low, double high) {
  if (isinf(low) && isinf(high)) return {free, 1, 0};
  if (isinf(low) || isinf(high)) {
    const double side = isinf(high) ? 1 : -1, distance = exp(side * free);
    return {(isinf(high) ? low : high) + side * distance, distance, side};
  }
  const double below = 1 / (1 + exp(-free)), above = 1 / (1 + exp(free)), width = high - low;
  return {free < 0 ? low + width * below : high - width * above, width * below * above,
          above - below};
}
