// Lloyd's algorithm on a sketch, for up to 64 centres. The centres are the means of a diagonal
// mixture whose weights and variances are all the same.
//
// A round has two phases. Launch: `splits` blocks a member and one phase at a time, or one block a
// member and many phases at once. Reference: mixture._reference.advance.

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

// The weight of centre k's points, then their sums, of which this finds a panel. The whole warp
// calls this.
template <typename Real>
__device__ void sum_points(const Real* columns, int stride, const Assigned* assigned, int n_points,
                           int n_dims, int k, int top, double* sums) {
  double panel[kPanel] = {}, count = 0;
#pragma unroll 4
  for (int i = lane_index(); i < n_points; i += kWarpSize) {
    const Assigned own = assigned[i];
    const double share = own.centres >> k & 1 ? own.share : 0;
    count += share;
#pragma unroll
    for (int j = 0; j < kPanel; ++j)
      panel[j] += share * columns[min(top + j, n_dims - 1) * stride + i];
  }
  count = warp_reduce(count, Sum());
  const double sum = warp_transposed_sum(panel);
  const int j = top + lane_index();
  if (lane_index() < kPanel && j < n_dims) sums[1 + j] = sum;
  if (j == 0) sums[0] = count;
}

// One block's points. The whole block calls the methods.
template <typename Real>
struct Share {
  const double* weights;
  Real* columns;  // (D, stride)
  Assigned* assigned;
  int n_points, stride, n_dims, n_centres;

  __device__ void transpose(const Real* points) const {
    for (int at = threadIdx.x; at < n_points * n_dims; at += blockDim.x) {
      columns[at % n_dims * stride + at / n_dims] = points[at];
    }
  }

  // `sums` gets the log-likelihood and the weight, and then those of `sum_points` for each centre.
  __device__ void assign(const Member& member, const Mixture& mixture, double* sums) const {
    __shared__ __align__(16) Real centres[kMostValues];
    const int width = ceil_div(n_centres, kPanel) * kPanel;
    const double peak = mixture.offset(0) + mixture.shift();
    const double slope = square(*mixture.whitener(0)) / 2;
    const Real tie = sizeof(Real) == 8 ? kTiedLogJoints / slope : 0;
    for (int at = threadIdx.x; at < n_dims * width; at += blockDim.x) {
      centres[at] = Real(mixture.mean(min(at % width, n_centres - 1))[at / width]);
    }
    __syncthreads();
    double log_likelihood = 0, total = 0;
    for (int i = threadIdx.x; i < n_points; i += blockDim.x) {
      const double weight = weights[i] / member.weight_unit;
      Uint64 nearest = 0;
      const Real distance =
          find_nearest(columns + i, stride, centres, n_centres, n_dims, tie, nearest);
      assigned[i] = {nearest, weight / __popcll(nearest)};
      log_likelihood += weight * (peak - slope * distance);
      total += weight;
    }
    log_likelihood = block_reduce(log_likelihood, Sum());
    total = block_reduce(total, Sum());
    if (threadIdx.x == 0) sums[0] = log_likelihood, sums[1] = total;
    const int n_tasks = member.stop == kRunning ? n_centres * ceil_div(n_dims, kPanel) : 0;
    for (int task = warp_index(); task < n_tasks; task += warp_count()) {
      const int k = task % n_centres, top = task / n_centres * kPanel;
      sum_points(columns, stride, assigned, n_points, n_dims, k, top, sums + 2 + k * (1 + n_dims));
    }
  }
};

__device__ inline double over_splits(const double* sums, int splits, int width) {
  double total = 0;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) total += sums[split * width];
  return total;
}

template <typename Real>
__global__ void __launch_bounds__(1024)
    lloyd(const Real* __restrict__ points, const double* __restrict__ weights, Member* members,
          double* parameters, double* history,
          Real* columns,       // (members, splits, D, size), scratch
          Assigned* assigned,  // (members, splits, size), scratch
          double* sums,        // (members, splits, 2 + K (1 + D)), scratch
          Index history_width, Index size, Index splits, Index first_phase, Index last_phase,
          ParameterLayout layout, IterationRule rule) {
  Member& member = members[blockIdx.x / splits];
  const Mixture mixture(layout, parameters, member.slot);
  const int n_dims = layout.n_dims, n_centres = layout.n_components;
  const int first = blockIdx.x % splits * size, width = 2 + n_centres * (1 + n_dims);
  const Share<Real> share = {weights + member.first_entry + first,
                             columns + blockIdx.x * size * n_dims,
                             assigned + blockIdx.x * size,
                             int(min(member.n_rows - first, size)),
                             int(size),
                             n_dims,
                             n_centres};
  sums += Index(blockIdx.x) * width;
  if (first_phase == 0) share.transpose(points + (member.first_row + first) * n_dims);

  for (int phase = first_phase; phase <= last_phase; ++phase) {
    __syncthreads();
    if ((phase % 2 && first > 0) || !member.waits()) return;
    if (phase % 2 == 0) {
      share.assign(member, mixture, sums);
      continue;
    }
    const int n_values = member.stop == kRunning ? n_centres * n_dims : 0;
    for (int at = threadIdx.x; at < n_values; at += blockDim.x) {
      const double* own = sums + 2 + at / n_dims * (1 + n_dims);
      const double count = over_splits(own, splits, width);
      const double sum = over_splits(own + 1 + at % n_dims, splits, width);
      if (count >= kEmptyCount) mixture.mean(at / n_dims)[at % n_dims] = sum / count;
    }
    __syncthreads();
    if (threadIdx.x > 0) continue;
    const Summary all = {over_splits(sums, splits, width), over_splits(sums + 1, splits, width)};
    conclude(member, all, rule, history + member.slot * history_width);
  }
}
