// A model's matrices, as the recursions read them.
//
// _statespace/_cuda/source.py writes the struct `Layout`, with its sizes and a struct for each of
// its matrices:
//
//   kFirst, kCount       where its free entries are in a row of entries
//   kVaries              whether that is a step's row, and not the model's
//   kUnroll              how far loops over its rows are unrolled
//   row(i, free, visit)  calls visit(j, value, slot) for each entry of row i that is not zero. The
//                        slot is its place among the free entries, or -1 if it is a constant.

#pragma once

#include "common/base.cuh"
#include "gpustats._statespace.records:INFINITE_FROM"
#include "gpustats._statespace.records:LOST_IN_ROUNDING"

struct Task {
#include "gpustats._statespace.records:TASK"
};

// The first columns of a task's results.
enum Total {
#include "gpustats._statespace.records:Total"
};

// Adding to -0.0 changes no number, so the compiler drops the first addition of such a sum.
constexpr double kEmptySum = -0.0;

// A sum of terms of that total size is zero if nothing but rounding is left of it.
__device__ inline double snapped(double sum, double size) {
  return fabs(sum) <= kLostInRounding * size ? 0 : sum;
}

__device__ inline double as_covariance(double value) {
  return fabs(value) >= kInfiniteFrom ? copysign(infinity<double>(), value) : value;
}

__device__ inline double as_variance(double value) {
  return value < 0 && value > -kInfiniteFrom ? 0 : fabs(as_covariance(value));
}

// One matrix. Up to `MostHeld` free entries are kept in registers.
template <typename Pattern, int MostHeld>
struct Entries {
  static constexpr bool kIsHeld = Pattern::kCount <= MostHeld && Pattern::kUnroll > 1;
  static constexpr int kUnroll = Pattern::kUnroll;
  Choose<kIsHeld, Vector<double, Pattern::kCount ? Pattern::kCount : 1>, const double*> free;

  template <bool Varying>
  __device__ void load(const double* entries) {
    if constexpr (Pattern::kVaries == Varying && kIsHeld) {
#pragma unroll
      for (int slot = 0; slot < Pattern::kCount; ++slot)
        free[slot] = entries[Pattern::kFirst + slot];
    } else if constexpr (Pattern::kVaries == Varying) {
      free = entries + Pattern::kFirst;
    }
  }

  template <typename Visit>
  __device__ void row(int i, Visit visit) const {
    Pattern::row(i, free, visit);
  }

  // Row i times a vector whose entries are `stride` apart.
  __device__ double dot(int i, const double* vector, int stride = 1,
                        double total = kEmptySum) const {
    row(i, [&](int j, double value, int) { total += value * vector[j * stride]; });
    return total;
  }

  __device__ double snapped_dot(int i, const double* vector, int stride = 1) const {
    double size = 0;
    row(i, [&](int j, double value, int) { size += fabs(value * vector[j * stride]); });
    return snapped(dot(i, vector, stride), size);
  }

  // The only entry of row i.
  __device__ double at(int i) const {
    double found = 0;
    row(i, [&](int, double value, int) { found = value; });
    return found;
  }

  // The compiler would read entries in memory once, before all the steps, and then spill them.
  __device__ Entries afresh() const {
    Entries copy = *this;
#ifdef __CUDA_ARCH__
    if constexpr (!kIsHeld) asm volatile("" : "+l"(copy.free));
#endif
    return copy;
  }

  // Replaces a vector by its product with this square matrix, or with its transpose, plus any that
  // is `added`.
  template <bool Transposed = false, int Size>
  __device__ void apply(double (&vector)[Size], const double* added = nullptr) const {
    const Entries own = afresh();
    double product[Size];
#pragma unroll
    for (int j = 0; j < Size; ++j) product[j] = added ? added[j] : kEmptySum;
#pragma unroll kUnroll
    for (int i = 0; i < Size; ++i) {
      if constexpr (Transposed) {
        own.row(i, [&](int j, double value, int) { product[j] += value * vector[i]; });
      } else {
        product[i] = own.dot(i, vector, 1, product[i]);
      }
    }
#pragma unroll
    for (int j = 0; j < Size; ++j) vector[j] = product[j];
  }
};

template <typename Layout, int Threads>
struct System {
  static constexpr int kMostHeld = Threads == 1 ? 36 : 16;
  Entries<typename Layout::Transition, kMostHeld> transition;
  Entries<typename Layout::Process, 0> process;  // A thread copies out its own rows.
  Entries<typename Layout::Drift, kMostHeld> drift;
  Entries<typename Layout::Loading, kMostHeld> loading;
  Entries<typename Layout::Noise, kMostHeld> noise;
  Entries<typename Layout::Offset, kMostHeld> offset;

  template <bool Varying>
  __device__ void load(const double* entries) {
    transition.template load<Varying>(entries);
    process.template load<Varying>(entries);
    drift.template load<Varying>(entries);
    loading.template load<Varying>(entries);
    noise.template load<Varying>(entries);
    offset.template load<Varying>(entries);
  }
};
