// Philox4x32-10 and the draws made from it. Reference, and the counter's layout:
// _runtime/philox.py.

#pragma once

#include "common/base.cuh"

using Words = Vector<unsigned, 4>;

// What a draw is for.
struct Site {
  enum : unsigned {
#include "gpustats._runtime.philox:Site"
  };
};

__device__ inline Words philox(Words counter, Uint64 key) {
  unsigned key_low = unsigned(key), key_high = unsigned(key >> 32);
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const Uint64 first = Uint64(0xD2511F53u) * counter[0];
    const Uint64 second = Uint64(0xCD9E8D57u) * counter[2];
    counter = {unsigned(second >> 32) ^ counter[1] ^ key_low, unsigned(second),
               unsigned(first >> 32) ^ counter[3] ^ key_high, unsigned(first)};
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
  return counter;
}

// The random numbers of one member of a batch.
struct Draws {
  Uint64 key;
  Index member;

  __device__ Words words(unsigned item, unsigned step, unsigned site) const {
    return philox({item, step, unsigned(member), unsigned(member >> 32) << 24 | site}, key);
  }
};

// Strictly between 0 and 1. Float32 takes 23 bits: with 24, the largest word would round to 1.
template <typename Real>
__device__ Real uniform(unsigned word) {
  if constexpr (sizeof(Real) == 4) {
    return __int_as_float(0x3f800000 | word >> 9) - (1.0f - 0x1p-24f);
  } else {
    return (word + 0.5) * 0x1p-32;
  }
}

// -log(u), which is positive. Float32 uses all 32 bits at either end of the interval, so it
// follows float64 into the tail and towards zero.
template <typename Real>
__device__ Real exponential(unsigned word) {
  if constexpr (sizeof(Real) == 4) {
    const float u = float(word) * 0x1p-32f + 0x1p-33f;
    const float rest = float(~word) * 0x1p-32f + 0x1p-33f;
    const float series = rest + rest * rest * (0.5f + rest * (1.0f / 3));
    return rest < 0x1p-6f ? series : __log2f(u) * float(-kLn2);
  } else {
    return -log(uniform<double>(word));
  }
}

// Four standard normals by Box and Muller's method.
template <typename Real>
__device__ Vector<Real, 4> normals(const Words& words) {
  Vector<Real, 4> result;
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const Real squared_radius = 2 * exponential<Real>(words[i]);
    const Real radius = squared_radius * rsqrt(squared_radius);
    const Real half_turns = 2 * uniform<Real>(words[i + 1]) - 1;
    Real sine, cosine;
    if constexpr (sizeof(Real) == 4) {
      __sincosf(3.14159265f * half_turns, &sine, &cosine);
    } else {
      sincospi(half_turns, &sine, &cosine);
    }
    result[i] = radius * cosine;
    result[i + 1] = radius * sine;
  }
  return result;
}
