// Unsigned integers in the order of the numbers that they stand for.

#pragma once

#include "common/base.cuh"

template <typename Real>
struct Keys {
  using Key = Choose<sizeof(Real) == 4, unsigned, Uint64>;
  static constexpr int kBits = 8 * sizeof(Real);
  static constexpr Key kSign = Key(1) << (kBits - 1);

  __device__ static Key of(Real x) {
    const Key bits = kBits == 32 ? Key(__float_as_int(x)) : Key(__double_as_longlong(x));
    return bits & kSign ? ~bits : bits | kSign;
  }

  __device__ static Real number(Key key) {
    const Key bits = key & kSign ? key ^ kSign : ~key;
    return kBits == 32 ? Real(__int_as_float(int(bits))) : Real(__longlong_as_double(Index(bits)));
  }
};
