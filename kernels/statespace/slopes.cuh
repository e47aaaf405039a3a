// The derivatives of a log-likelihood by a model's free entries, summed over steps in registers.
// A thread holds its own rows of the process covariance's, and its own columns of the others'.

#pragma once

#include "statespace/filter.cuh"

template <typename Layout, int Threads>
struct Slopes {
  using Team = Group<Layout::kSize, Threads>;
  static constexpr int kSize = Layout::kSize, kRows = Team::kRows, kChannels = Layout::kChannels;

  double transition[kSize][kRows] = {}, process[kRows][kSize] = {}, drift[1][kRows] = {};
  double loading[kChannels][kRows] = {}, noise[kChannels][1] = {}, offset[kChannels][1] = {};

  // Writes out and clears those of the matrices that vary, or of those that do not.
  template <bool Varying>
  __device__ void flush(double* out, const double* entries) {
    columns<typename Layout::Transition, Varying>(transition, out, entries);
    columns<typename Layout::Drift, Varying>(drift, out, entries);
    columns<typename Layout::Loading, Varying>(loading, out, entries);
    columns<typename Layout::Noise, Varying>(noise, out, entries);
    columns<typename Layout::Offset, Varying>(offset, out, entries);
    using Process = typename Layout::Process;
    if constexpr (Process::kVaries == Varying) {
#pragma unroll
      for (int k = 0; k < kRows; ++k) {
        Process::row(Team::row(k), entries + Process::kFirst, [&](int j, double, int slot) {
          if (slot >= 0 && Team::is_active()) out[Process::kFirst + slot] = process[k][j];
          process[k][j] = 0;
        });
      }
    }
  }

 private:
  template <typename Pattern, bool Varying, int Rows, int Held>
  __device__ static void columns(double (&sums)[Rows][Held], double* out, const double* entries) {
    if constexpr (Pattern::kVaries == Varying) {
#pragma unroll Pattern::kUnroll
      for (int i = 0; i < Rows; ++i) {
        Pattern::row(i, entries + Pattern::kFirst, [&](int j, double, int slot) {
          if (slot >= 0 && Team::holds(j)) out[Pattern::kFirst + slot] = sums[i][Team::place_of(j)];
        });
#pragma unroll
        for (int k = 0; k < Held; ++k) sums[i][k] = 0;
      }
    }
  }
};
