// Full covariances of up to 32 columns in float64. Each warp works alone, on a tile of 32 rows.
//
// With `Gaps`, a lane fills in its row. If P is the precision matrix and d the difference from the
// mean, zero where it is missing, the missing entries have mean -inverse(P_mm) (P d)_m and
// covariance inverse(P_mm). Such a kernel's blocks have large workspaces, so they take turns at the
// `n_tasks` of the plan.

#pragma once

#include "common/tensor_cores64.cuh"
#include "common/workspace.cuh"
#include "mixture/window.cuh"

#include "gpustats.mixture._records:GAPS_ON_CHIP"
#include "gpustats.mixture._records:NARROW_WARPS"

// The numbers that a lane keeps for so many gaps: a triangle, and a row under it.
__device__ constexpr int gap_values(int n_gaps) { return triangle_index(n_gaps, n_gaps); }

template <int Dims, bool Gaps>
struct RowTile {
  static constexpr int kWidth = ceil_div(Dims, 16) * 16;
  // The padding spreads a fragment over the banks, and with gaps also a column.
  static constexpr int kStride = kWidth + 4 + Gaps;
  static constexpr int kValues = kWarpSize * (kStride + Gaps * gap_values(kGapsOnChip));
  double* const values = dynamic_shared<double>() + warp_index() * kValues;

  __device__ double* row(int number) const { return values + number * kStride; }
  __device__ double* spare() const { return row(kWarpSize); }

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
};

// One lane's row, and the Cholesky factor L of its P_mm, whose diagonal is held inverted.
template <int Dims>
struct NarrowRow {
  // P is a product of whiteners, so a pivot below this share of its entry has lost too many digits.
  static constexpr double kLeastPivot = 1e-4;
  double x[Dims];
  unsigned missing = 0;
  int n_gaps = 0;
  double* kept;

  // `workspaces` has gap_values(most_missing) numbers for each thread of the launch.
  __device__ void read(const RowTile<Dims, true>& tile, double* workspaces, int most_missing) {
#pragma unroll
    for (int j = 0; j < Dims; ++j)
      missing |= unsigned(isnan(x[j] = tile.row(lane_index())[j])) << j;
    n_gaps = __popcll(missing);
    const Index warp = global_thread_index() / kWarpSize;
    kept = n_gaps <= kGapsOnChip ? tile.spare()
                                 : workspaces + warp * kWarpSize * gap_values(most_missing);
    kept += lane_index();
  }

  // Writes the completed difference from the mean. Returns the log of the determinant of L.
  __device__ double complete(const Mixture& mixture, Index k, const double* __restrict__ precision,
                             double* out) const {
    double away[Dims];
#pragma unroll
    for (int j = 0; j < Dims; ++j)
      out[j] = away[j] = missing >> j & 1 ? 0 : x[j] - mixture.mean(k)[j];
    bool is_sound = true;
    for_gaps(n_gaps, [&](int a, int column) {
      double pull = 0;
#pragma unroll
      for (int j = 0; j < Dims; ++j) pull += precision[j * Dims + column] * away[j];
      for_gaps(a + 1, [&](int b, int other) {
        const double whole = precision[other * Dims + column];
        double entry = whole;
#pragma unroll 1
        for (int c = 0; c < b; ++c) entry -= at(a, c) * at(b, c);
        if (b == a) is_sound &= entry > kLeastPivot * whole;
        entry = at(a, b) = b == a ? rsqrt(entry) : entry * at(b, b);
        pull = b == a ? pull * entry : pull - entry * at(n_gaps, b);
      });
      at(n_gaps, a) = pull;
    });
    if (!is_sound) factor_by_rotations(kept, missing, mixture.whitener(k), out);

    double product = 1;
    int exponent = 0;
    unsigned left = missing;
#pragma unroll 1
    for (int a = n_gaps - 1; a >= 0; --a) {
      double shift = at(n_gaps, a);
#pragma unroll 1
      for (int b = a + 1; b < n_gaps; ++b) shift -= at(b, a) * at(n_gaps, b);
      const int column = 31 - __clz(left);
      out[column] = -(at(n_gaps, a) = shift * at(a, a)), left ^= 1u << column;
      const int power = exponent_of(product *= at(a, a));
      product *= power_of_two<double>(-power), exponent += power;
    }
    return -(log(product) + exponent * kLn2);
  }

  // L becomes its inverse, whose rows' outer products add up to the gaps' covariance.
  __device__ void invert() const {
#pragma unroll 1
    for (int a = 1; a < n_gaps; ++a) {
#pragma unroll 1
      for (int b = 0; b < a; ++b) {
        double total = 0;
#pragma unroll 1
        for (int c = b; c < a; ++c) total -= at(a, c) * at(c, b);
        at(a, b) = total * at(a, a);
      }
    }
  }

  __device__ double& at(int a, int b) const { return kept[triangle_index(a, b) * kWarpSize]; }

  // visit(number, column), for the first `count` gaps.
  template <typename Visit>
  __device__ __forceinline__ void for_gaps(int count, Visit visit) const {
    unsigned left = missing;
#pragma unroll 1
    for (int a = 0; a < count; ++a, left &= left - 1) visit(a, __ffs(left) - 1);
  }

 private:
  // The same L and the same row under it, by Givens's rotations of the whitener's rows. The missing
  // entries of `away`, which are zero, hold each row meanwhile.
  __device__ __noinline__ static void factor_by_rotations(double* kept, unsigned missing,
                                                          const double* whitener, double* away) {
    NarrowRow row;
    row.kept = kept, row.missing = missing;
    const int n = __popcll(missing);
    for (int i = 0; i < gap_values(n); ++i) kept[i * kWarpSize] = 0;
    for (int i = 0; i < Dims; ++i, whitener += Dims) {
      double y = 0;
      for (int j = 0; j <= i; ++j) y += missing >> j & 1 ? 0 : whitener[j] * away[j];
      row.for_gaps(n, [&](int, int column) { away[column] = whitener[column]; });
      row.for_gaps(n, [&](int a, int column) {
        if (away[column] == 0) return;
        const double length = hypot(row.at(a, a), away[column]);
        const double cosine = row.at(a, a) / length, sine = away[column] / length;
        const auto rotate = [&](double& held, double& arriving) {
          const double turned = cosine * held + sine * arriving;
          arriving = cosine * arriving - sine * held, held = turned;
        };
        row.for_gaps(n, [&](int b, int other) {
          if (b >= a) rotate(row.at(b, a), away[other]);
        });
        rotate(row.at(n, a), y);
      });
    }
    for (int a = 0; a < n; ++a) row.at(a, a) = 1 / row.at(a, a);
  }
};
