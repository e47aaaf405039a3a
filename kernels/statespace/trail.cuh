// What the filter leaves behind for the way back: a record after each channel of each step.
//
// Each thread reads back only what it wrote, and neighbouring threads write neighbouring words.
// A record has the innovation, and if `States` the filtered state too.

#pragma once

#include "statespace/filter.cuh"

template <typename Layout, int Threads, bool States>
struct Trail {
  using Kalman = Filter<Layout, Threads>;
  using Team = typename Kalman::Team;
  static constexpr int kSize = Layout::kSize, kRows = Team::kRows;
  static constexpr int kIsWide = 2 + kRows, kMean = kIsWide + 1, kCovariance = kMean + kRows;
  static constexpr int kWide = kCovariance + kRows * kSize;
  static constexpr int kWidth = States ? kWide + kRows * (kSize + 3) : kIsWide;

  double* words;  // (records, kWidth, n_threads), from this thread's first
  Index n_threads;

  __device__ double& at(Index record, int word) const {
    return words[(record * kWidth + word) * n_threads];
  }

  __device__ void store(Index record, const typename Kalman::Innovation& found) const {
    at(record, 0) = found.error;
    if (isnan(found.error)) return;
    at(record, 1) = found.precision;
#pragma unroll
    for (int k = 0; k < kRows; ++k) at(record, 2 + k) = found.gain[k];
  }

  __device__ typename Kalman::Innovation innovation(Index record) const {
    typename Kalman::Innovation found;
    found.error = at(record, 0), found.precision = at(record, 1);
#pragma unroll
    for (int k = 0; k < kRows; ++k) found.gain[k] = at(record, 2 + k);
    return found;
  }

  __device__ void store(Index record, Kalman& filter) const {
    if constexpr (States) {
      at(record, kIsWide) = filter.is_wide;
#pragma unroll
      for (int k = 0; k < kRows; ++k) at(record, kMean + k) = Team::pick(filter.mean, k);
      each_word(filter, [&](int word, double& value) { at(record, word) = value; });
    }
  }

  // Of the mean, only the thread's own entries come back.
  __device__ void load(Index record, Kalman& filter, typename Team::Own& mean) const {
    if constexpr (States) {
      filter.is_wide = at(record, kIsWide) != 0;
#pragma unroll
      for (int k = 0; k < kRows; ++k) mean[k] = at(record, kMean + k);
      each_word(filter, [&](int word, double& value) { value = at(record, word); });
      Team::mirror(filter.covariance);
    }
  }

 private:
  template <typename Visit>
  __device__ static void each_word(Kalman& filter, Visit visit) {
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        if (!Team::kIsLone || j <= k) visit(kCovariance + k * kSize + j, filter.covariance[k][j]);
      }
    }
    if (!filter.is_wide) return;
    auto& wide = filter.wide;
    wide.each([&](int i) {
      const int first = kWide + Team::place_of(i) * (kSize + 3);
      visit(first, wide.weights[i]), visit(first + 1, wide.seen[i]);
      visit(first + 2, wide.gains[i]);
      for (int j = 0; j < kSize; ++j) visit(first + 3 + j, wide.columns[i][j]);
    });
  }
};
