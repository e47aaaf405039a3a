// Moments of x - mean under a tied covariance, for the marked runs. The M-step adds up the second
// moments of all components, so a block gives those of its own to the first. See tied.cuh and
// window.cuh.
//
// Launch: kNarrowWarps warps, each for runs of 32 rows. A block takes 8 * `Own` components.

#include "mixture/narrow_moments.cuh"
#include "mixture/tied.cuh"

// A warp's sums of share * (1, z) for each component. The whole warp calls these.
template <int Dims, int Own>
struct LinearMoments {
  static constexpr int kPanels = Moments<Dims>::kPanels;
  double counts[Own] = {}, sums[Own][kPanels / 2][4] = {};

  // The shares are of the components 8 p + lane_row() in the lane's two rows.
  __device__ __forceinline__ void add(const typename Moments<Dims>::Rows& z,
                                      const double (&shares)[Own][2]) {
#pragma unroll
    for (int p = 0; p < Own; ++p) {
      counts[p] += shares[p][0] + shares[p][1];
#pragma unroll
      for (int m = 0; m < kPanels / 2; ++m) {
        const double a[4] = {z[2 * m][0], z[2 * m + 1][0], z[2 * m][1], z[2 * m + 1][1]};
        mma(sums[p][m], a, shares[p]);
      }
    }
  }

  __device__ void flush(double (&totals)[8 * Own][1 + Dims]) const {
#pragma unroll
    for (int p = 0; p < Own; ++p) {
      const double count = warp_reduce<4>(counts[p], Sum());
      if (lane_column() == 0) totals[8 * p + lane_row()][0] += count;
#pragma unroll
      for (int at = 0; at < 2 * kPanels; ++at) {
        const int j = at / 2 * 8 + lane_row();
        if (j < Dims) totals[8 * p + 2 * lane_column() + at % 2][1 + j] += sums[p][at / 4][at % 4];
      }
    }
  }
};

// A block's moments about the centre.
template <int Dims, int Own>
struct Totals {
  double linear[8 * Own][1 + Dims], pooled[moment_count(Dims, false)];
  double offsets[8 * Own][Dims];  // of the means from the centre

  // Adds the moments about the means of `n_own` components. The whole block calls this.
  __device__ void add_to(double* moments, Index width, int n_own) const {
    for (int at = threadIdx.x; at < n_own * (1 + Dims); at += blockDim.x) {
      const int c = at / (1 + Dims), i = at % (1 + Dims);
      moments[c * width + triangle_index(i, 0)] += i ? first(c, i - 1) : linear[c][0];
    }
    for (int at = threadIdx.x; at < Dims * Dims; at += blockDim.x) {
      const int i = at / Dims, j = at % Dims, place = triangle_index(i + 1, j + 1);
      if (j > i) continue;
      double sum = pooled[place];
      for (int c = 0; c < n_own; ++c)
        sum -= offsets[c][i] * linear[c][1 + j] + first(c, i) * offsets[c][j];
      moments[place] += sum;
    }
  }

  __device__ double first(int c, int i) const {
    return linear[c][1 + i] - linear[c][0] * offsets[c][i];
  }
};

template <typename Stored, int Dims, int Own>
__global__ void __launch_bounds__(kNarrowWarps* kWarpSize, kLeastBlocks<Dims>)
    moments_tied(const Stored* __restrict__ x, const Member* members, double* parameters,
                 double* tables, WindowPlan plan, double* partials, Index n_partials,
                 const unsigned char* __restrict__ marks, Index n_runs, double* tied) {
  constexpr int kRun = kNarrowWarps * kWarpSize, kPanels = Moments<Dims>::kPanels;
  __shared__ Totals<Dims, Own> totals;
  const Window<double> window(members, parameters, tables, plan);
  const RunMarks runs(marks, n_runs, window, plan);
  if (!window.needs_moments(kRun) || !runs.marks[0]) return;
  const TiedTable table(tied, window.position, plan.layout);
  const int top = window.group * 8 * Own, last = window.n_rows - 1, stride = window.splits * kRun;
  const int n_own = min(int(window.mixture.n_components) - top, 8 * Own);
  const auto column = [&](int i) { return min(8 * i + lane_row(), Dims - 1); };
  double centre[kPanels];
#pragma unroll
  for (int i = 0; i < kPanels; ++i) centre[i] = table.centre()[column(i)];
  x += window.first_row * Dims;

  Moments<Dims> pooled;
  LinearMoments<Dims, Own> linear;
#pragma unroll 1
  for (int first = window.split * kRun + warp_index() * kWarpSize; first <= last; first += stride) {
    const int coming = min(first + stride + lane_index(), last);
    prefetch(x + Index(coming) * Dims), prefetch(window.peaks() + coming);
    prefetch(window.scales() + coming);
#pragma unroll
    for (int p = 0; p < Own; ++p) {
      const int row = min(first + stride + 8 * lane_column(), last);
      prefetch(window.log_joints(top + min(8 * p + lane_row(), n_own - 1)) + row);
    }
#pragma unroll(Dims <= 16 ? 4 : 1)
    for (int eight = 0; eight < kWarpSize; eight += 8) {
      const int row = first + eight + 2 * lane_column();
      const auto peaks = load_vector<2>(window.peaks() + row);
      const auto scales = load_vector<2>(window.scales() + row);
      double shares[Own][2], weights[2] = {};
      typename Moments<Dims>::Rows z;
#pragma unroll
      for (int p = 0; p < Own; ++p) {
        const int c = 8 * p + lane_row();
        const auto terms = load_vector<2>(window.log_joints(top + min(c, n_own - 1)) + row);
#pragma unroll
        for (int s = 0; s < 2; ++s) {
          const double share = scales[s] * exp_of_negative(terms[s] - peaks[s]);
          weights[s] += shares[p][s] = c < n_own && scales[s] > 0 ? share : 0;
        }
      }
#pragma unroll
      for (int s = 0; s < 2; ++s) {
        weights[s] = warp_strided_sum<4>(weights[s]);
#pragma unroll
        for (int i = 0; i < kPanels; ++i)
          z[i][s] = x[Index(min(row + s, last)) * Dims + column(i)] - centre[i];
      }
      pooled.template add<false>(z, weights);
      linear.add(z, shares);
    }
  }

  double* const flat = &totals.linear[0][0];
  for (int at = threadIdx.x; at < sizeof(totals) / sizeof(double); at += blockDim.x) flat[at] = 0;
  for (int warp = 0; warp < kNarrowWarps; ++warp) {
    __syncthreads();
    if (warp == warp_index()) pooled.flush(totals.pooled), linear.flush(totals.linear);
  }
  for (int at = threadIdx.x; at < n_own * Dims; at += blockDim.x) {
    const int c = at / Dims, j = at % Dims;
    totals.offsets[c][j] = window.mixture.mean(top + c)[j] - table.centre()[j];
  }
  __syncthreads();
  totals.add_to(window.moments(partials, top, n_partials), window.mixture.sums_width(), n_own);
}
