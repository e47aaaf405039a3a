// A transition matrix in the registers of a group of lanes, each of which owns a few states.
//
// A state past the last copies it, so that it does not trip the underflow guard, and emits nothing.

#pragma once

#include "common/warp.cuh"
#include "hmm/records.cuh"

template <typename Real, int States, int Lanes>
struct Columns {
  static constexpr int kOwn = ceil_div(States, Lanes), kWidth = Lanes * kOwn;
  using Own = Vector<Real, kOwn>;
  // entries[m * kOwn + i][j] leads from state i of lane (rank ^ m) to this lane's state j.
  Real entries[kWidth][kOwn];

  __device__ static int rank() { return threadIdx.x % Lanes; }
  __device__ static int state(int j) { return rank() * kOwn + j; }
  __device__ static int source(int at) { return (rank() ^ at / kOwn) * kOwn + at % kOwn; }
  __device__ static bool exists(int state) { return kWidth == States || state < States; }
  __device__ static int clamped(int state) { return exists(state) ? state : States - 1; }

  __device__ void load(const Real* matrix) {
#pragma unroll
    for (int at = 0; at < kWidth; ++at) {
#pragma unroll
      for (int j = 0; j < kOwn; ++j) {
        entries[at][j] = matrix[clamped(source(at)) * States + clamped(state(j))];
      }
    }
  }

  // The group's value for source(at).
  __device__ static Real gather(const Own& own, int at) {
    return at < kOwn ? own[at] : __shfl_xor_sync(kAllLanes, own[at % kOwn], at / kOwn);
  }

  template <typename T, typename Operation>
  __device__ static T reduce(const Vector<T, kOwn>& own, Operation operation) {
    T result = own[0];
#pragma unroll
    for (int j = 1; j < kOwn; ++j) result = operation(result, own[j]);
    return warp_reduce<Lanes>(result, operation);
  }

  // This lane's part of a row of S. Past the end it repeats the last.
  __device__ static Own read(const Real* row) {
    Own own;
    if constexpr (kWidth == States) {
      own = load_vector<kOwn>(row + state(0));
    } else {
#pragma unroll
      for (int j = 0; j < kOwn; ++j) own[j] = row[clamped(state(j))];
    }
    return own;
  }

  // What was read, with zeros past the row's end. It waits for the read, so call it late.
  __device__ static Own trimmed(Own own) {
#pragma unroll
    for (int j = 0; j < kOwn; ++j) own[j] = exists(state(j)) ? own[j] : 0;
    return own;
  }

  __device__ static void write(Real* row, const Own& own) {
    if constexpr (kWidth == States) {
      store_vector(row + state(0), own);
    } else {
#pragma unroll
      for (int j = 0; j < kOwn; ++j) {
        if (exists(state(j))) row[state(j)] = own[j];
      }
    }
  }

  __device__ static void normalise(Own& own) {
    const Real scale = ordinary_reciprocal(reduce(own, Sum()));
#pragma unroll
    for (int j = 0; j < kOwn; ++j) own[j] *= scale;
  }
};
