// Up to `rounds` rounds of Lloyd's algorithm on a sketch, for up to 64 centres. The centres are the
// means of a diagonal mixture whose weights and variances are all the same.
//
// Launch: a block per member. Reference: mixture._reference.advance.

#include "common/block.cuh"
#include "mixture/conclude.cuh"

constexpr int kMostValues = 4096;  // of the centres, with K rounded up to whole panels
constexpr int kPanel = 4;

struct alignas(16) Assigned {
  Uint64 centres;  // the nearest, as bits
  double share;    // the point's weight for each of them
};

// Returns the squared distance. `column` is the point's first entry in a (D, stride) array.
template <typename Real>
__device__ Real find_nearest(const Real* column, int stride, const Real* centres, int n_centres,
                             int n_dims, Real tie, Uint64& nearest) {
  const int width = ceil_div(n_centres, kPanel) * kPanel;
  Real least = infinity<Real>();
  for (int first = 0; first < n_centres; first += kPanel) {
    Real distances[kPanel] = {};
#pragma unroll 4
    for (int j = 0; j < n_dims; ++j) {
      const Vector<Real, kPanel> entries = load_vector<kPanel>(centres + j * width + first);
#pragma unroll
      for (int c = 0; c < kPanel; ++c) distances[c] += square(column[j * stride] - entries[c]);
    }
#pragma unroll
    for (int c = 0; c < kPanel; ++c) {
      if (first + c >= n_centres) break;
      if (distances[c] < least - tie) nearest = 0;
      if (distances[c] <= least + tie) nearest |= Uint64(1) << first + c;
      least = min(least, distances[c]);
    }
  }
  return least;
}

// Moves a panel of centre k's entries to the mean of its points. The whole warp calls this.
template <typename Real>
__device__ void move_centre(const Real* columns, int stride, const Assigned* assigned, int n_points,
                            int n_dims, int k, int top, double* centre) {
  double sums[kPanel] = {}, count = 0;
#pragma unroll 4
  for (int i = lane_index(); i < n_points; i += kWarpSize) {
    const Assigned own = assigned[i];
    const double share = own.centres >> k & 1 ? own.share : 0;
    count += share;
#pragma unroll
    for (int j = 0; j < kPanel; ++j)
      sums[j] += share * columns[min(top + j, n_dims - 1) * stride + i];
  }
  count = warp_reduce(count, Sum());
  const double sum = warp_transposed_sum(sums);
  const int j = top + lane_index();
  if (lane_index() < kPanel && j < n_dims && count >= kEmptyCount) centre[j] = sum / count;
}

template <typename Real>
__global__ void __launch_bounds__(1024)
    lloyd(const Real* __restrict__ points, const double* __restrict__ weights, Member* members,
          double* parameters, double* history,
          Real* columns,       // (members, D, size), scratch
          Assigned* assigned,  // (members, size), scratch
          Index history_width, Index size, Index rounds, Layout layout, Rule rule) {
  __shared__ __align__(16) Real centres[kMostValues];
  Member& member = members[blockIdx.x];
  const Mixture mixture(layout, parameters, member.slot);
  const int n_points = member.n_rows, n_dims = layout.n_dims, n_centres = layout.n_components;
  const int width = ceil_div(n_centres, kPanel) * kPanel;
  const double peak = mixture.offset(0) + mixture.shift(), slope = square(*mixture.whitener(0)) / 2;
  const Real tie = sizeof(Real) == 8 ? kTiedLogJoints / slope : 0;
  points += member.first_row * n_dims, weights += member.first_entry;
  columns += blockIdx.x * size * n_dims, assigned += blockIdx.x * size;
  for (int at = threadIdx.x; at < n_points * n_dims; at += blockDim.x) {
    columns[at % n_dims * size + at / n_dims] = points[at];
  }

  for (int round = 0; round < rounds && member.waits(); ++round) {
    for (int at = threadIdx.x; at < n_dims * width; at += blockDim.x) {
      centres[at] = Real(mixture.mean(min(at % width, n_centres - 1))[at / width]);
    }
    __syncthreads();
    Summary all = {};
    for (int i = threadIdx.x; i < n_points; i += blockDim.x) {
      const double weight = weights[i] / member.weight_unit;
      Uint64 nearest = 0;
      const Real distance =
          find_nearest(columns + i, size, centres, n_centres, n_dims, tie, nearest);
      assigned[i] = {nearest, weight / __popcll(nearest)};
      all.log_likelihood += weight * (peak - slope * distance);
      all.weight += weight;
    }
    const bool running = member.stop == kRunning;
    all.log_likelihood = block_reduce(all.log_likelihood, Sum());
    all.weight = block_reduce(all.weight, Sum());
    const int n_tasks = running ? n_centres * ceil_div(n_dims, kPanel) : 0;
    for (int task = warp_index(); task < n_tasks; task += warp_count()) {
      const int k = task % n_centres, top = task / n_centres * kPanel;
      move_centre(columns, size, assigned, n_points, n_dims, k, top, mixture.mean(k));
    }
    if (threadIdx.x == 0) conclude(member, all, rule, history + member.slot * history_width);
    __syncthreads();
  }
}
