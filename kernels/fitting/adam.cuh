// Adam's step for one coordinate. Reference: _fitting.adam.

#pragma once

#include "common/base.cuh"
#include "gpustats._fitting.adam:BOOST_GAIN"
#include "gpustats._fitting.adam:BOOST_LOSS"
#include "gpustats._fitting.adam:FIRST_DECAY"
#include "gpustats._fitting.adam:SECOND_DECAY"

struct Adam {
  double first_weight, second_weight;

  // Steps count from 1.
  __device__ explicit Adam(Index step)
      : first_weight(1 - pow(kFirstDecay, double(step))),
        second_weight(1 - pow(kSecondDecay, double(step))) {}

  // Updates the coordinate's moments, and returns its move uphill at a rate of 1.
  __device__ double advance(double& first, double& second, double& boost, double gradient,
                            bool is_location) const {
    const bool keeps_on = is_location && gradient * first > 0;
    boost = keeps_on ? kBoostGain * boost : max(kBoostLoss * boost, 1.0);
    first = kFirstDecay * first + (1 - kFirstDecay) * gradient;
    second = kSecondDecay * second + (1 - kSecondDecay) * square(gradient);
    return boost * first / first_weight / (1 + sqrt(second / second_weight));
  }
};
