// log sum exp of terms that arrive one at a time.

#pragma once

#include "common/base.cuh"

template <typename Real>
struct LogSumExp {
  // Finite from the start, so that a term of -inf adds zero and not NaN.
  Real largest = -Limits<Real>::kHuge;
  Real total = 0;

  __device__ void add(Real term) {
    const Real ratio = exp_of_negative(-fabs(term - largest));
    total = term > largest ? total * ratio + 1 : total + ratio;
    largest = max(largest, term);
  }

  __device__ Real value() const { return largest + log(total); }

  // The share of the sum that `term` makes up. It holds however large the terms are.
  __device__ Real share(Real term) const { return fast_divide(fast_exp(term - largest), total); }
};
