// Moments of x - mean for full covariances of few columns. See narrow.cuh and window.cuh.
//
// Launch: kNarrowWarps warps, which take the same rows and a component each.

#include "mixture/narrow.cuh"

// A warp's sums. A lane's columns are 8 i + lane_row(). The whole warp calls these.
template <int Dims, bool Gaps>
struct Moments {
  static constexpr int kPanels = RowTile<Dims, Gaps>::kWidth / 8;
  double second[kPanels / 2][kPanels][4] = {}, first[kPanels] = {}, count = 0;

  // Each lane gives the weight of its row. Rows of the gaps' covariance are not `Observed`.
  template <bool Observed>
  __device__ void add(const RowTile<Dims, Gaps>& tile, double weight, const double* mean) {
    double centre[kPanels];
#pragma unroll
    for (int i = 0; i < kPanels; ++i)
      centre[i] = mean && 8 * i + lane_row() < Dims ? mean[8 * i + lane_row()] : 0;
#pragma unroll
    for (int step = 0; step < kWarpSize; step += 8) {
      double a[kPanels / 2][4], b[kPanels][2];
#pragma unroll
      for (int s = 0; s < 2; ++s) {
        const int row = step + 4 * s + lane_column();
        const double share = Observed ? __shfl_sync(kAllLanes, weight, row) : 1;
#pragma unroll
        for (int i = 0; i < kPanels; ++i) {
          b[i][s] = 8 * i < Dims ? tile.row(row)[8 * i + lane_row()] - centre[i] : 0;
          a[i / 2][2 * s + i % 2] = share * b[i][s];
          if (Observed) first[i] += share * b[i][s];
        }
      }
#pragma unroll
      for (int m = 0; m < kPanels / 2; ++m) {
#pragma unroll
        for (int i = 0; i <= 2 * m + 1; ++i) {
          if (8 * i < Dims) mma(second[m][i], a[m], b[i]);
        }
      }
    }
  }

  // The lanes' rows of inverse(L) go through the tile one after another, with no room between.
  __device__ void add_gaps(const RowTile<Dims, Gaps>& tile, NarrowRow<Dims>& row, double share) {
    const int n_own = share > 0 ? row.n_gaps() : 0, end = warp_inclusive_scan(n_own, Sum());
    const int start = end - n_own, total = __shfl_sync(kAllLanes, end, kWarpSize - 1);
    const double root = sqrt(share);
    row.with_factor([](auto& gaps) { gaps.invert(); });
#pragma unroll 1
    for (int top = 0; top < total; top += kWarpSize) {
      tile.clear();
      row.with_factor([&](auto& gaps) {
        gaps.up_to(n_own, [&](int a) {
          if (unsigned(start + a - top) >= kWarpSize) return;
          double* own = tile.row(start + a - top);
          gaps.up_to(a + 1, [&](int b) { own[gaps.column(b)] = root * gaps.at(a, b); });
        });
      });
      __syncwarp();
      add<false>(tile, 1, nullptr);
    }
  }

  __device__ void flush(double* moments) {
    count = warp_reduce(count, Sum());
    if (lane_index() == 0) moments[0] += count;
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      const int row = 8 * i + lane_row();
      const double sum = warp_reduce<4>(first[i], Sum());
      if (row >= Dims) continue;
      double* out = moments + triangle_index(row + 1, 0);
      if (lane_column() == 0) out[0] += sum;
#pragma unroll
      for (int j = 0; j < 2 * (i + 1); ++j) {
        const int column = j / 2 * 8 + 2 * lane_column() + j % 2;
        if (column <= row) out[1 + column] += second[i / 2][j / 2][i % 2 * 2 + j % 2];
      }
    }
  }
};

template <typename Stored, int Dims, bool Gaps>
__global__ void __launch_bounds__(kNarrowWarps* kWarpSize, kLeastBlocks<Dims>)
    moments_narrow(const Stored* __restrict__ x, const Member* members, double* parameters,
                   double* tables, WindowPlan plan, double* partials,
                   const double* __restrict__ precisions,  // (members, K, D, D) if there are gaps
                   double* workspaces, Index most_missing, Index n_tasks) {
  const RowTile<Dims, Gaps> tile;
  tile.clear();
  for (Index task = blockIdx.x; task < n_tasks; task += gridDim.x) {
    const Window<double> window(members, parameters, tables, plan, task);
    const Mixture& mixture = window.mixture;
    const Index k = Index(window.group) * kNarrowWarps + warp_index();
    if (!window.needs_moments(kWarpSize) || k >= mixture.n_components) continue;
    Moments<Dims, Gaps> moments;
#pragma unroll 1
    for (int first = window.split * kWarpSize; first < window.n_rows;
         first += window.splits * kWarpSize) {
      const double share = window.share(k, first + lane_index());
      moments.count += share;
      if (!__any_sync(kAllLanes, share > kNegligibleShare)) continue;
      tile.load(x + (window.first_row + first) * Dims, window.n_rows - first);
      NarrowRow<Dims> row;
      if constexpr (Gaps) row.read(tile, workspaces, most_missing);
      const bool has_gaps = Gaps && __any_sync(kAllLanes, row.n_gaps());
      if (has_gaps) {
        const double* precision =
            precisions + (window.position * mixture.n_components + k) * Dims * Dims;
        row.complete(mixture, k, precision, tile.row(lane_index()));
        __syncwarp();
      }
      moments.template add<true>(tile, share, has_gaps ? nullptr : mixture.mean(k));
      if (has_gaps) moments.add_gaps(tile, row, share);
    }
    moments.flush(window.moments(partials, k));
  }
}
