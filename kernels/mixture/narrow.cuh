// Full covariances of few columns in float64. Each warp works alone, on a tile of 32 rows.
//
// Runs of 32 rows that have gaps go to kernels of their own, in which a lane first fills in its
// row. Their blocks have large workspaces, so they take turns at the `n_tasks` of the plan.

#pragma once

#include "common/tensor_cores64.cuh"
#include "common/workspace.cuh"
#include "mixture/gap_factor.cuh"
#include "mixture/window.cuh"

#include "gpustats.mixture._records:NARROW_WARPS"

// On a multiprocessor. Left alone, the compiler would spend so many registers on gaps that two fit.
template <int Dims>
constexpr int kLeastBlocks = Dims <= 16 ? 3 : 1;

// The runs of a window that mark_gaps or tabulate_tied has set aside for other kernels. Null is
// none.
struct RunMarks {
  const unsigned char* marks;
  int n_rows;

  __device__ RunMarks(const unsigned char* all, Index n_runs, const Window<double>& window,
                      const WindowPlan& plan)
      : marks(all ? all + window.position * n_runs + plan.first / kWarpSize : nullptr),
        n_rows(window.n_rows) {}

  // Calls `visit(first row)` for the runs from `start` on, `stride` rows apart, that are `marked`
  // or else those that are not. The whole warp calls this.
  template <typename Visit>
  __device__ __forceinline__ void for_runs(bool marked, int start, int stride, Visit visit) const {
#pragma unroll 1
    for (Index top = start; top < n_rows; top += Index(stride) * kWarpSize) {
      const Index own = top + Index(stride) * lane_index();
      const bool is_chosen = own < n_rows && marked == (marks && marks[own / kWarpSize]);
#pragma unroll 1
      for (unsigned left = __ballot_sync(kAllLanes, is_chosen); left; left &= left - 1) {
        visit(int(top) + stride * (__ffs(left) - 1));
      }
    }
  }
};

template <int Dims, bool Gaps>
struct RowTile {
  static constexpr int kWidth = ceil_div(Dims, 16) * 16;
  // The padding spreads a fragment over the banks, and with gaps also a column.
  static constexpr int kStride = kWidth + 4 + Gaps;
  static constexpr int kValues = kWarpSize * kStride;
  double* const values = dynamic_shared<double>() + warp_index() * kValues;

  __device__ double* row(int number) const { return values + number * kStride; }

  // The whole warp calls these.
  __device__ void clear() const {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kStride; ++i) values[i * kWarpSize + lane_index()] = 0;
    __syncwarp();
  }

  template <typename Stored>
  __device__ void load(const Stored* __restrict__ x, int n_rows) const {
    const int last = min(n_rows, kWarpSize) * Dims - 1;
    Stored own[Dims];
#pragma unroll
    for (int i = 0; i < Dims; ++i) own[i] = x[min(i * kWarpSize + lane_index(), last)];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Dims; ++i) {
      const unsigned place = i * kWarpSize + lane_index();
      row(place / Dims)[place % Dims] = int(place) <= last ? own[i] : 0;
    }
    __syncwarp();
  }

  // The lane's two entries of a vector, among the eight from 8 * step on.
  __device__ static void operand(int step, const double* __restrict__ vector, double (&b)[2]) {
#pragma unroll
    for (int s = 0; s < 2; ++s) {
      const int column = 8 * step + 4 * s + lane_column();
      b[s] = column < Dims ? vector[column] : 0;
    }
  }

  // Those columns of the rows less `mean`, as the left operands of two products. Rows with
  // gaps have had it taken off already.
  __device__ void operands(int step, const double* __restrict__ mean, double (&a)[2][4]) const {
    double centre[2] = {};
    if constexpr (!Gaps) operand(step, mean, centre);
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      const int i = at / 2, s = at % 2;
      a[i / 2][2 * s + i % 2] =
          row(8 * i + lane_row())[8 * step + 4 * s + lane_column()] - centre[s];
    }
  }

  // The squared length of W (row - mean) for each row, of which a lane gets row
  // 8 * lane_column() + lane_row().
  __device__ double distances(const double* __restrict__ whitener,
                              const double* __restrict__ mean) const {
    constexpr int kSteps = ceil_div(Dims, 8);
    double y[kSteps][2][4] = {}, squares[4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      double a[2][4], b[2];
      operands(step, mean, a);
#pragma unroll
      for (int panel = step; panel < kSteps; ++panel) {
        const int entry = 8 * panel + lane_row();
        operand(step, whitener + min(entry, Dims - 1) * Dims, b);
        if (entry >= Dims) b[0] = b[1] = 0;
        mma(y[panel][0], a[0], b);
        mma(y[panel][1], a[1], b);
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) squares[i / 2] += square(y[step][i / 4][i % 4]);
    }
    return warp_transposed_sum<4, 1, 4>(squares);
  }
};

// One lane's row. Few gaps are worked out in registers, and the others in the workspace.
template <int Dims>
struct NarrowRow {
  static constexpr int kFew = Dims < 6 ? Dims : 6;
  double x[Dims];
  GapFactor<Dims, kFew> few;
  GapFactor<Dims, 0> many;
  bool is_spilled;

  // `workspaces` has room for `most_missing` gaps for each thread of the launch.
  __device__ void read(const RowTile<Dims, true>& tile, double* workspaces, int most_missing) {
    ColumnMask<Dims> missing = 0;
#pragma unroll
    for (int j = 0; j < Dims; ++j)
      missing |= ColumnMask<Dims>(isnan(x[j] = tile.row(lane_index())[j])) << j;
    few.mark(missing), many.mark(missing);
    const Index first =
        global_thread_index() / kWarpSize * triangle_index(most_missing, most_missing);
    many.spilled = workspaces + first * kWarpSize + lane_index();
  }

  __device__ int n_gaps() const { return many.count; }

  // Writes the completed difference from the mean. Returns the log of the determinant of L.
  __device__ __forceinline__ double complete(const Mixture& mixture, Index k,
                                             const double* __restrict__ precision, double* out) {
    double away[Dims];
#pragma unroll
    for (int j = 0; j < Dims; ++j) {
      out[j] = away[j] = many.missing >> j & 1 ? 0 : x[j] - mixture.mean(k)[j];
    }
    is_spilled = n_gaps() > kFew || !few.factor(precision, away);
    return is_spilled ? complete_slowly(many, mixture.whitener(k), precision, out) : few.fill(out);
  }

  // visit(factor), with the one that `complete` used.
  template <typename Visit>
  __device__ __forceinline__ void with_factor(Visit visit) {
    is_spilled ? visit(many) : visit(few);
  }

 private:
  __device__ __noinline__ static double complete_slowly(GapFactor<Dims, 0> gaps,
                                                        const double* whitener,
                                                        const double* precision, double* away) {
    if (!gaps.factor(precision, away)) gaps.factor_by_rotations(whitener, away);
    return gaps.fill(away);
  }
};
