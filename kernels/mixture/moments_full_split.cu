// Moments for full covariances, on tensor cores. See window.cuh.
//
// With u = sqrt(share) y, the second moments are the sum of u u^T, and whitening leaves u in just
// the lanes that must supply both operands. If all of a block's components are mild, y is only
// scaled, and whiten_moments does the rest.
//
// Launch: a warp for each component of a group, up to kMostWarps.

#include "mixture/split_full.cuh"

// Lifts small shares clear of float16's floor, and leaves room for a y of 1,000.
constexpr float kLift = 64;

template <int Tiles>
struct SplitMoments {
  float first[Tiles][2] = {};
  float second[triangle_index(Tiles, 0)][2][4] = {};

  __device__ void add(const float (&y)[Tiles][2][4], const Vector<float, 4>& roots) {
    Split<4> u[Tiles];
#pragma unroll
    for (int i = 0; i < Tiles; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Vector<float, 4> run;
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          run[e] = roots[e] * y[i][e / 2][2 * half + e % 2];
          first[i][half] += roots[e] * run[e];
        }
        u[i].set_run(run, half);
      }
#pragma unroll
      for (int j = 0; j <= i; ++j) {
#pragma unroll
        for (int p = 0; p < 2; ++p) {
          const Split<2> across = {{u[j].high[p], u[j].high[p + 2]},
                                   {u[j].low[p], u[j].low[p + 2]}};
          multiply_add(second[triangle_index(i, j)][p], u[i], across);
        }
      }
    }
  }

  static constexpr int kCount = 2 * Tiles + 8 * triangle_index(Tiles, 0);

  __device__ float& operator[](int i) {
    const int j = i - 2 * Tiles;
    return j < 0 ? first[i / 2][i % 2] : second[j / 8][j / 4 % 2][j % 4];
  }

  // The whole warp calls this.
  __device__ void add_to(double* moments, int n_dims) const {
    constexpr float kUnlift = 1 / (kLift * kLift);
#pragma unroll
    for (int i = 0; i < 2 * Tiles; ++i) {
      const int row = 8 * i + lane_row();
      const float sum = warp_reduce<4>(first[i / 2][i % 2], Sum());
      if (row >= n_dims) continue;
      double* out = moments + triangle_index(row + 1, 0);
      if (lane_column() == 0) out[0] += sum * kUnlift;
#pragma unroll
      for (int j = 0; j <= i; ++j) {
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          const int column = 8 * j + 2 * lane_column() + e;
          const float entry = second[triangle_index(i / 2, j / 2)][j % 2][2 * (i % 2) + e];
          if (column <= row) out[1 + column] += entry * kUnlift;
        }
      }
    }
  }
};

// A warp's work on component k. One that has none of its own only helps to fetch the rows.
template <int Tiles>
struct Summation {
  static constexpr int kRows = RowRuns<Tiles>::kRows, kOwnRows = kRows / kWarpSize;
  const Window<float>& window;
  RowRuns<Tiles>& rows;
  float* roots;  // (kRows,), in shared memory
  Index k;
  bool works;

  // The whole block calls this.
  template <typename Whitener>
  __device__ __forceinline__ void add(const float* x, const Whitener& whitener, double* moments) {
    // Volatile keeps these in local memory, which leaves the registers to the inner loop.
    constexpr int kCount = SplitMoments<Tiles>::kCount;
    volatile float totals[kCount];
#pragma unroll 1
    for (int i = 0; i < kCount; ++i) totals[i] = 0;
    float count = 0;
    rows.for_each(x, window, [&](int first, const auto& run) {
      if (!works) return;
      const int row = first + kOwnRows * lane_index();
      auto shares = load_vector<kOwnRows>(window.log_joints(k) + row);
      const auto peaks = load_vector<kOwnRows>(window.peaks() + row);
      const auto scales = load_vector<kOwnRows>(window.scales() + row);
      float weight = 0;
#pragma unroll
      for (int u = 0; u < kOwnRows; ++u) {
        const float share = window.share(shares[u], peaks[u], scales[u]);
        weight += share;
        shares[u] = share > 0 ? kLift * share * rsqrt(share) : 0;
      }
      count += weight;
      store_vector(roots + kOwnRows * lane_index(), shares);
      __syncwarp();
      unsigned lanes_with_weight = __ballot_sync(kAllLanes, weight > 0);

      SplitMoments<Tiles> of_run;
#pragma unroll 2
      for (int step = 0; step < kRows; step += kStep, lanes_with_weight >>= kStep / kOwnRows) {
        if (lanes_with_weight % (1 << kStep / kOwnRows) == 0) continue;
        float y[Tiles][2][4];
        whitener.whiten(run, step, y);
        const auto root = [&](int e) { return roots[step + Whitener::row(e)]; };
        of_run.add(y, {root(0), root(1), root(2), root(3)});
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) of_run[i] += totals[i];
#pragma unroll
      for (int i = 0; i < kCount; ++i) totals[i] = of_run[i];
    });
    if (!works) return;
    SplitMoments<Tiles> total;
#pragma unroll
    for (int i = 0; i < kCount; ++i) total[i] = totals[i];
    total.add_to(moments, window.mixture.n_dims);
    count = warp_reduce(count, Sum());
    if (lane_index() == 0) moments[0] += count;
  }
};

template <int Tiles>
__global__ void __launch_bounds__(kMostWarps* kWarpSize, Tiles <= 2 ? 2 : 1)
    moments_full_split(const float* __restrict__ x, const Member* members, double* parameters,
                       float* tables, WindowPlan plan, double* partials) {
  __shared__ RowRuns<Tiles> rows;
  __shared__ __align__(16) float roots[kMostWarps][RowRuns<Tiles>::kRows];
  const Window<float> window(members, parameters, tables, plan);
  if (!window.needs_moments(rows.kRows)) return;
  const Index own = window.group * warp_count() + warp_index();
  const Index k = min(own, plan.layout.n_components - 1);
  Summation<Tiles> summation = {window, rows, roots[warp_index()], k, own == k};
  if (__syncthreads_or(!is_mild(window.mixture, k))) {
    summation.add(x, SplitWhitener<Tiles>(window.mixture, k), window.moments(partials, k));
  } else {
    summation.add(x, Scaler<Tiles>(window.mixture, k), window.moments(partials, k));
  }
}
