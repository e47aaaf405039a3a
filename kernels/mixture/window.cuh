// The general E-step works on a window of each member's rows, through a table of bounded size:
//
//   weigh_*     fills the table with log joint densities, less the mixture's shift;
//   normalise   adds each row's peak and scale: its share of k is scale * exp(table[k] - peak);
//   moments_*   adds up moments under those shares.
//
// Each launch has `groups` x `splits` blocks a member: a block takes a group of the components or
// columns, and every `splits`-th run of rows. Reference: mixture._reference.expectation.

#pragma once

#include "common/warp.cuh"
#include "mixture/records.cuh"

// The window is `width` rows, a multiple of 256, from the row `first` on.
struct WindowPlan {
  ParameterLayout layout;
#include "gpustats.mixture._records:WINDOW"
};

// One block's view of its member's window.
template <typename Real>
struct Window {
  const Index position;
  const Member& member;
  const Mixture mixture;
  const int group, split, splits, width;
  const int n_rows;  // 0 if the member does not wait for this pass
  const Index first_row, first_entry;
  Real* const table;  // (K + 2, width)

  __device__ Window(const Member* members, double* parameters, Real* tables, const WindowPlan& plan,
                    Index block = blockIdx.x)
      : position(unsigned(block) / unsigned(plan.groups * plan.splits)),
        member(members[position]),
        mixture(plan.layout, parameters, member.slot),
        group(unsigned(block) % unsigned(plan.groups)),
        split(unsigned(block) / unsigned(plan.groups) % unsigned(plan.splits)),
        splits(plan.splits),
        width(plan.width),
        n_rows(member.waits() ? max(min(member.n_rows - plan.first, plan.width), Index(0)) : 0),
        first_row(member.first_row + plan.first),
        first_entry(member.first_entry + plan.first),
        table(tables + position * (plan.layout.n_components + 2) * plan.width) {}

  __device__ Real* log_joints(Index k) const { return table + k * width; }
  __device__ Real* peaks() const { return log_joints(mixture.n_components); }
  __device__ Real* scales() const { return peaks() + width; }

  // Calls `visit(k, log joint density)` for one row. With many components a window has few rows,
  // so each thread must keep many loads in flight.
  template <typename Visit>
  __device__ void for_components(int row, Visit visit) const {
    constexpr int kAtOnce = sizeof(Real) == 4 ? 32 : 8;
    const Real* entry = table + row;
    Index k = 0;
    for (; k + kAtOnce <= mixture.n_components; k += kAtOnce) {
      Real terms[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, entry += width) terms[i] = *entry;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) visit(k + i, terms[i]);
    }
#pragma unroll 8
    for (; k < mixture.n_components; ++k, entry += width) visit(k, *entry);
  }

  // From the last row to the next multiple of 256, scales are 0 and peaks are huge.
  __device__ static Real share(Real log_joint, Real peak, Real scale) {
    return scale > 0 ? scale * fast_exp(log_joint - peak) : 0;
  }

  __device__ Real share(Index k, int row) const {
    return share(log_joints(k)[row], peaks()[row], scales()[row]);
  }

  // Whether a block with runs of `run` rows has moments to take. The last pass only scores.
  __device__ bool needs_moments(int run) const {
    return split * run < n_rows && member.stop == kRunning;
  }

  // The row's weight, in units of the member's largest.
  __device__ double weight(const double* weights, int row) const {
    return row >= n_rows ? 0 : weights ? weights[first_entry + row] / member.weight_unit : 1;
  }

  // This block's moments of component k, in partials (members, n_partials or splits, K, 1 + M).
  __device__ double* moments(double* partials, Index k, Index n_partials = 0) const {
    const Index own = position * (n_partials ? n_partials : splits) + split;
    return partials + own * mixture.sums_size() + k * mixture.sums_width() + 1;
  }
};
