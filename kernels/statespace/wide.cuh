// The wide part of a state's covariance: W diag(weights) W', which is what is left of the initial
// covariance. Bierman's update subtracts no variances, so it is right however large they are, and a
// diffuse state is just one with a huge weight. Reference: _statespace._reference.wide.
//
// It lives in memory, since it is soon folded into the plain covariance. Every method is a
// collective of the thread group, and leaves what it wrote visible to all.

#pragma once

#include "gpustats._statespace.records:MILD_SHRINKAGE"
#include "gpustats._statespace.records:NOTICED_SHARE"
#include "gpustats._statespace.records:SIGHTINGS"
#include "statespace/group.cuh"
#include "statespace/system.cuh"

template <int Size, int Threads>
struct Wide {
  using Team = Group<Size, Threads>;
  static constexpr int kPitch = Team::kPitch;

  double columns[Size][kPitch], weights[Size];
  double unsettled[Size];  // Above 0 while an observation may yet shrink the column abruptly
  double seen[Size], gains[Size];  // The last observation's loading on each column, and its gain.

  // Calls visit(j) for this thread's share of the rows or columns, between barriers.
  template <typename Visit>
  __device__ static void each(Visit visit) {
    Team::sync();
#pragma unroll 1
    for (int j = Team::lane(); j < Size; j += Threads) visit(j);
    Team::sync();
  }

  // Factors a semidefinite matrix in place. Taking the largest pivot first keeps the columns'
  // entries within 1, whatever the weights. Until a column has had its turn, its weight is -1.
  __device__ void factor(const double* covariance) {
    each([&](int i) {
      bool is_alone = true;
      for (int j = 0; j < Size; ++j) {
        columns[i][j] = covariance[i * Size + j];
        is_alone &= j == i || columns[i][j] == 0;
      }
      weights[i] = -1, unsettled[i] = kSightings, seen[i] = gains[i] = 0;
      if (is_alone) weights[i] = columns[i][i] < 0 ? 0 : columns[i][i], columns[i][i] = 1;
    });
    for (int j = next_pivot(); j >= 0; j = next_pivot()) {
      const double pivot = columns[j][j] < 0 ? 0 : columns[j][j];
      each([&](int i) {
        if (i == j || weights[i] != -1 || pivot == 0) return;
        const double multiple = columns[i][j] / pivot;
        for (int l = 0; l < Size; ++l) {
          if (l == j || weights[l] != -1) continue;
          const double left = columns[i][l] - multiple * columns[j][l];
          columns[i][l] =
              fabs(left) <= 8 * Limits<double>::kEpsilon * fabs(columns[i][l]) ? 0 : left;
        }
      });
      each([&](int i) {
        columns[i][j] = pivot == 0 || weights[i] != -1 ? 0 : columns[i][j] / pivot;
        if (i == j) weights[j] = pivot;
      });
    }
  }

  __device__ int next_pivot() const {
    int best = -1;
#pragma unroll 1
    for (int j = 0; j < Size; ++j) {
      if (weights[j] == -1 && (best < 0 || columns[j][j] > columns[best][best])) best = j;
    }
    return best;
  }

  template <typename Transition>
  __device__ void predict(const Transition& transition) {
    const Transition own = transition.afresh();
    each([&](int j) {
      if (weights[j] == 0) return;
      double column[Size];
#pragma unroll
      for (int i = 0; i < Size; ++i) column[i] = columns[i][j];
#pragma unroll Transition::kUnroll
      for (int i = 0; i < Size; ++i) columns[i][j] = own.snapped_dot(i, column);
    });
  }

  // Fills `seen`, and returns what this part adds to the channel's variance.
  template <typename Loading>
  __device__ double look(const Loading& loading, int channel) {
    each([&](int j) {
      seen[j] = weights[j] == 0 ? 0 : loading.snapped_dot(channel, &columns[0][j], kPitch);
    });
    double total = 0;
#pragma unroll 1
    for (int j = 0; j < Size; ++j) total += weights[j] * square(seen[j]);
    return total;
  }

  // Takes the plain part's variance and gain for the channel last looked at, and completes the
  // gain.
  __device__ void update(double plain, typename Team::Own& gain) {
    double variance = plain;
#pragma unroll 1
    for (int j = 0; j < Size; ++j) {
      const bool is_writer = j % Threads == Team::lane();
      if (seen[j] == 0) {
        if (is_writer) gains[j] = 0;
        continue;
      }
      const double share = weights[j] * square(seen[j]), total = variance + share;
      const double own_gain = total == 0 ? 0 : weights[j] * seen[j] / total;
      const double kept = total == 0 ? 1 : variance / total;
      variance = total;
      if (Team::is_active()) {
#pragma unroll
        for (int k = 0; k < Team::kRows; ++k) {
          double& entry = columns[Team::row(k)][j];
          const double before = entry;
          entry = snapped(before - seen[j] * gain[k], fabs(before));
          gain[k] = gain[k] * kept + own_gain * before;
        }
      }
      Team::sync();
      if (!is_writer) continue;
      weights[j] *= kept, gains[j] = own_gain;
      if (share >= kNoticedShare * plain) unsettled[j] = max(unsettled[j] - 1, 0.0);
      if (share > kMildShrinkage * plain) unsettled[j] = kSightings;
    }
    Team::sync();
  }

  // Whether row i could join a plain variance of that size without swamping what is to come.
  __device__ bool is_harmless(int i, double plain, bool trusts_the_past) const {
    bool harmless = true;
#pragma unroll 1
    for (int j = 0; j < Size; ++j) {
      const bool is_settled = trusts_the_past && unsettled[j] == 0 && weights[j] < kInfiniteFrom;
      harmless &=
          is_settled || !(weights[j] * square(columns[i][j]) > kMildShrinkage * fabs(plain));
    }
    return harmless;
  }

  __device__ double variance(int i) const {
    double total = 0;
#pragma unroll 1
    for (int l = 0; l < Size; ++l) total += weights[l] * square(columns[i][l]);
    return total;
  }

  __device__ void add_row(int i, typename Team::Whole& row) const {
#pragma unroll 1
    for (int l = 0; l < Size; ++l) {
      const double weighted = weights[l] * columns[i][l];
      if (weighted == 0) continue;
#pragma unroll
      for (int j = 0; j < Size; ++j) row[j] += weighted * columns[j][l];
    }
  }

  __device__ bool has_weight_from(double least) const {
    bool found = false;
#pragma unroll 1
    for (int j = 0; j < Size; ++j) found |= !(weights[j] < least);
    return found;
  }

  // Takes a vector of the columns' coefficients from after the last update to before it.
  __device__ void undo_update(double* vector, int stride = 1) const {
    double later = 0;
#pragma unroll 1
    for (int j = Size - 1; j >= 0; --j) {
      if (seen[j] == 0) continue;
      vector[j * stride] -= gains[j] * later;
      later += seen[j] * vector[j * stride];
    }
  }
};
