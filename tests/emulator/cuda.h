// CUDA C++ as g++ can compile it. Like NVRTC under a pip install, it offers no standard headers.

#pragma once

#include "runtime.h"

#define __global__
#define __device__
#define __constant__ static
#define __noinline__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Nothing else in a kernel's library is thread-local, so the runtime can measure and poison it.
#define __shared__ static thread_local

#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define blockDim emulator::block_size
#define gridDim emulator::grid_size

#define EMULATE_UNARY(name)                                     \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
EMULATE_UNARY(exp)
EMULATE_UNARY(exp2)
EMULATE_UNARY(log)
EMULATE_UNARY(log1p)
EMULATE_UNARY(log2)
EMULATE_UNARY(lgamma)
EMULATE_UNARY(sqrt)
EMULATE_UNARY(fabs)
EMULATE_UNARY(floor)
EMULATE_UNARY(rint)
EMULATE_UNARY(ceil)
EMULATE_UNARY(trunc)
EMULATE_UNARY(expm1)
EMULATE_UNARY(log10)
EMULATE_UNARY(cbrt)
EMULATE_UNARY(erf)
EMULATE_UNARY(erfc)
EMULATE_UNARY(sin)
EMULATE_UNARY(cos)
EMULATE_UNARY(tan)
EMULATE_UNARY(asin)
EMULATE_UNARY(acos)
EMULATE_UNARY(atan)
EMULATE_UNARY(sinh)
EMULATE_UNARY(cosh)
EMULATE_UNARY(tanh)
EMULATE_UNARY(asinh)
EMULATE_UNARY(acosh)
EMULATE_UNARY(atanh)

#define EMULATE_BINARY(name)                                                \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
EMULATE_BINARY(pow)
EMULATE_BINARY(atan2)
EMULATE_BINARY(hypot)
EMULATE_BINARY(fmod)
EMULATE_BINARY(copysign)

// Overloads, not templates: mixed types are as ambiguous here as they are in CUDA.
#define EMULATE_ORDER(T)                                     \
  inline T max(T a, T b) { return a < b || a != a ? b : a; } \
  inline T min(T a, T b) { return b < a || a != a ? b : a; }
EMULATE_ORDER(int)
EMULATE_ORDER(unsigned)
EMULATE_ORDER(long long)
EMULATE_ORDER(unsigned long long)
EMULATE_ORDER(float)
EMULATE_ORDER(double)

#define EMULATE_REAL(T)                                       \
  inline bool isnan(T x) { return __builtin_isnan(x); }       \
  inline bool isinf(T x) { return __builtin_isinf(x); }       \
  inline bool isfinite(T x) { return __builtin_isfinite(x); } \
  inline T rsqrt(T x) { return 1 / sqrt(x); }
EMULATE_REAL(float)
EMULATE_REAL(double)

inline float __expf(float x) { return exp(x); }
inline float __log2f(float x) { return log2(x); }
inline float __fdividef(float a, float b) { return a * (1 / b); }
inline void __sincosf(float x, float* sine, float* cosine) { __builtin_sincosf(x, sine, cosine); }
inline void sincos(double x, double* sine, double* cosine) { __builtin_sincos(x, sine, cosine); }
inline void sincospi(double x, double* sine, double* cosine) {
  __builtin_sincos(3.14159265358979323846 * x, sine, cosine);
}
inline void sincospif(float x, float* sine, float* cosine) {
  *sine = __builtin_sin(3.14159265358979323846 * x);
  *cosine = __builtin_cos(3.14159265358979323846 * x);
}

template <typename T>
T __ldg(const T* address) {
  return *address;
}
inline int __popcll(unsigned long long bits) { return __builtin_popcountll(bits); }
inline int __clz(unsigned bits) { return __builtin_clz(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __ffsll(unsigned long long bits) { return __builtin_ffsll(bits); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }

// Every thread must wait at the same line of source.
inline void __syncthreads(int line = __builtin_LINE()) { emulator::sync_block(line); }
inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) {
  emulator::sync_lanes(mask, line);
}

namespace emulator {

template <typename T>
T read_lane(unsigned mask, T value, unsigned lane, int line) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof value);
  __builtin_memcpy(&value, exchange(mask, bits, line) + lane, sizeof value);
  return value;
}

}  // namespace emulator

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32, int line = __builtin_LINE()) {
  return emulator::read_lane(mask, value, threadIdx.x % 32 / width * width + source % width, line);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int line = __builtin_LINE()) {
  return emulator::read_lane(mask, value, threadIdx.x % 32 ^ bits, line);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance, int line = __builtin_LINE()) {
  const unsigned lane = threadIdx.x % 32;
  return emulator::read_lane(mask, value, lane >= distance ? lane - distance : lane, line);
}

inline unsigned __ballot_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
  const unsigned long long* lanes = emulator::exchange(mask, predicate != 0, line);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= lanes[lane] << lane;
  return votes;
}

inline int __any_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
  return __ballot_sync(mask, predicate, line) != 0;
}

inline int __syncthreads_or(int predicate, int line = __builtin_LINE()) {
  static int votes;
  votes |= predicate != 0;
  __syncthreads(line);
  const int result = votes;
  __syncthreads(line);
  votes = 0;
  __syncthreads(line);
  return result;
}

// Blocks run one after another, and a fiber until it waits.
inline void __threadfence() {}
inline unsigned long long atomicAdd(unsigned long long* counter, unsigned long long amount) {
  return (*counter += amount) - amount;
}
inline void atomicMax(unsigned long long* place, unsigned long long value) {
  *place = value > *place ? value : *place;
}
inline unsigned atomicAdd(unsigned* counter, unsigned amount) {
  return (*counter += amount) - amount;
}

namespace emulator {

// A parameter's type as NumPy spells it: its kind and size, and whether it is a pointer to that.
template <typename T>
struct Describe {
  static constexpr int kind() {
    if constexpr (__is_class(T)) {
      return 'V';
    } else {
      return T(0.5) != 0 ? 'f' : T(-1) < 0 ? 'i' : 'u';
    }
  }
  static constexpr Parameter value = {kind(), sizeof(T), 0};
};

template <typename T>
struct Describe<T*> {
  static constexpr Parameter value = {Describe<T>::value.kind, sizeof(T), 1};
};

template <typename... A>
int describe(void (*)(A...), Parameter* out) {
  ((*out++ = Describe<A>::value), ...);
  return sizeof...(A);
}

template <typename... A>
void invoke(void (*kernel)(A...), const unsigned long long* slots) {
  struct InOrder {  // Braces fix the order in which the arguments are read.
    InOrder(void (*kernel)(A...), A... arguments) { kernel(arguments...); }
  };
  const auto next = [&](auto value) {
    __builtin_memcpy(&value, slots, sizeof value);
    slots += (sizeof value + 7) / 8;
    return value;
  };
  InOrder{kernel, next(A())...};
}

}  // namespace emulator

#define EMULATOR_ENTRY(...)                                                                     \
  extern "C" __attribute__((visibility("default"))) int describe(emulator::Parameter* out) {    \
    return emulator::describe(__VA_ARGS__, out);                                                \
  }                                                                                             \
  extern "C" __attribute__((visibility("default"))) void run(const unsigned long long* slots) { \
    emulator::invoke(__VA_ARGS__, slots);                                                       \
  }                                                                                             \
  extern "C" __attribute__((visibility("default"))) void touch_shared() {                       \
    static thread_local volatile char anchor;                                                   \
    anchor = 0;                                                                                 \
  }
