// What the emissions of emissions.cuh have in common.

#pragma once

#include "hmm/records.cuh"

enum Code { kComplete, kMissing, kGapped };  // of a row of channels

template <int Dims>
__device__ int code_for(int n_missing) {
  return n_missing == 0 ? kComplete : n_missing == Dims ? kMissing : kGapped;
}

struct Reading {
  int code;      // a Code, or the symbol
  double shift;  // the part of the log density that all states share
  bool bad;
  bool hard;  // for the kernels in logs only
};

// One state's sufficient statistics.
struct Sums {
  double* first;
  Index stride;

  __device__ double& operator[](Index entry) const { return first[entry * stride]; }
};
