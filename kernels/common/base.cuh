// Types, constants and arithmetic for every kernel. NVRTC may have no standard headers.

#pragma once

using Index = long long;
using Uint64 = unsigned long long;

template <bool First, typename A, typename B>
struct Choice {
  using Type = A;
};

template <typename A, typename B>
struct Choice<false, A, B> {
  using Type = B;
};

template <bool First, typename A, typename B>
using Choose = typename Choice<First, A, B>::Type;

constexpr double kLog2Pi = 1.8378770664093454836;
constexpr double kLn2 = 0.69314718055994530942;
constexpr double kLog2E = 1.4426950408889634074;

template <typename Real>
struct Limits;

template <>
struct Limits<float> {
  static constexpr float kEpsilon = 0x1p-23f;
  static constexpr float kTiny = 0x1p-126f;
  static constexpr float kHuge = 0x1.fffffep127f;
};

template <>
struct Limits<double> {
  static constexpr double kEpsilon = 0x1p-52;
  static constexpr double kTiny = 0x1p-1022;
  static constexpr double kHuge = 0x1.fffffffffffffp1023;
};

// A hint that the thread will soon read from there.
__device__ inline void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
#endif
}

template <typename Real>
__device__ Real infinity() {
  return Real(__int_as_float(0x7f800000));
}

template <typename Real>
__device__ Real not_a_number() {
  return Real(__int_as_float(0x7fc00000));
}

template <typename T>
__device__ constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

__device__ constexpr int next_power_of_two(int n) {
  return n <= 1 ? 1 : 2 * next_power_of_two(ceil_div(n, 2));
}

template <typename T>
__device__ constexpr T square(T x) {
  return x * x;
}

// The float32 forms use the special-function unit. Their relative error is about 1e-7 * |x|
// for exponentials and 2e-7 for the quotient; the logarithm's absolute error is about 2e-7.
__device__ inline float fast_log2(float x) { return __log2f(x); }
__device__ inline double fast_log2(double x) { return log2(x); }
__device__ inline float fast_exp(float x) { return __expf(x); }
__device__ inline double fast_exp(double x) { return exp(x); }
__device__ inline float fast_divide(float a, float b) { return __fdividef(a, b); }
__device__ inline double fast_divide(double a, double b) { return a / b; }

// 1 / x with no branch, if both are normal numbers. One step triples the hardware's 20 bits.
__device__ inline float ordinary_reciprocal(float x) { return fast_divide(1.f, x); }
__device__ inline double ordinary_reciprocal(double x) {
  double rough;
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(rough) : "d"(x));
#else
  rough = __longlong_as_double(__double_as_longlong(1 / x) & -(1ll << 32));
#endif
  const double miss = 1 - x * rough;
  return rough + rough * (miss + miss * miss);
}

// The exponent e of a positive, normal x = m * 2^e with 1 <= m < 2.
__device__ inline int exponent_of(float x) { return (__float_as_int(x) >> 23) - 127; }
__device__ inline int exponent_of(double x) { return int(__double_as_longlong(x) >> 52) - 1023; }

// 2^e, or zero where that is below the normal numbers. e must not be above them.
template <typename Real>
__device__ Real power_of_two(int e) {
  if constexpr (sizeof(Real) == 4) {
    return __int_as_float(max(e + 127, 0) << 23);
  } else {
    return __longlong_as_double(Index(max(e + 1023, 0)) << 52);
  }
}

// 2^x for x <= 0. The float64 form has no branches, so many copies of it compile quickly: it is the
// Taylor series of 2^f for |f| <= 1/2, cut off below the rounding error.
__device__ inline float exp2_of_negative(float x) { return exp2(x); }
__device__ inline double exp2_of_negative(double x) {
  constexpr double kInverseFactorials[] = {
      1,         1,          1. / 2,      1. / 6,       1. / 24,       1. / 120,      1. / 720,
      1. / 5040, 1. / 40320, 1. / 362880, 1. / 3628800, 1. / 39916800, 1. / 479001600};
  x = x < -1100 ? -1100 : x;
  const double whole = rint(x), rest = (x - whole) * kLn2;
  double series = kInverseFactorials[12];
#pragma unroll
  for (int n = 11; n >= 0; --n) series = series * rest + kInverseFactorials[n];
  return series * power_of_two<double>(int(whole));
}

__device__ inline float exp_of_negative(float x) { return fast_exp(x); }
__device__ inline double exp_of_negative(double x) { return exp2_of_negative(x * kLog2E); }

// N values that move in accesses of up to 16 bytes. The address must be aligned to match.
template <typename T, int N>
struct alignas(N * sizeof(T) % 16 == 0  ? 16
               : N * sizeof(T) % 8 == 0 ? 8
                                        : sizeof(T)) Vector {
  T values[N];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

template <int N, typename T>
__device__ Vector<T, N> load_vector(const T* address) {
  return *reinterpret_cast<const Vector<T, N>*>(address);
}

template <int N, typename T>
__device__ void store_vector(T* address, const Vector<T, N>& vector) {
  *reinterpret_cast<Vector<T, N>*>(address) = vector;
}

__device__ inline Index global_thread_index() {
  return Index(blockIdx.x) * blockDim.x + threadIdx.x;
}

// Asks the host to examine the inputs and results. The flag is null under check=False.
__device__ inline void raise_flag(int* flag) {
  if (flag) *flag = 1;
}
