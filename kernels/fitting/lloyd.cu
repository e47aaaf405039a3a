// Lloyd's algorithm from given centres. Each set of points has `tries` runs.
//
// Phase 0 lays the points and the centres out by columns. Each round then has two phases: one gives
// the points to their nearest centres, and the other moves the centres or ends the run.
//
// Launch: `splits` blocks a run and one phase at a time, or one block a run and all phases at once.
// Reference: _fitting.kmeans._reference.lloyd.

#include "common/block.cuh"
#include "gpustats._fitting.kmeans._reference:TIE"
#include "gpustats._fitting.kmeans._reference:TOLERANCE"

constexpr int kPanel = 4;  // centres, or columns, that a thread takes at once

// One block's points. The whole block calls the methods.
template <typename Real>
struct Share {
  const double* weights;
  Index* labels;
  Real* columns;  // (D, stride)
  Real* panels;   // (D, width): all the centres
  int n_points, stride, n_dims, n_centres;

  __device__ int width() const { return ceil_div(n_centres, kPanel) * kPanel; }

  __device__ void transpose(const Real* points) const {
    for (int at = threadIdx.x; at < n_points * n_dims; at += blockDim.x) {
      columns[at % n_dims * stride + at / n_dims] = points[at];
    }
  }

  // Labels the points, and returns their potential.
  __device__ double assign() const {
    __shared__ Candidate<Real, int> by_part[1024];
    // If there are threads to spare, several share out the centres for one point.
    const int n_parts = max(min(int(blockDim.x) / n_points, width() / kPanel), 1);
    const int at_once = blockDim.x / n_parts, part = threadIdx.x / at_once;
    const int length = ceil_div(width() / kPanel, n_parts) * kPanel;
    double potential = 0;
    for (int first = 0; first < n_points; first += at_once) {
      const int i = first + threadIdx.x % at_once;
      Candidate<Real, int> best = {infinity<Real>(), 0};
      if (i < n_points) best = nearest(i, part * length, min((part + 1) * length, n_centres));
      if (n_parts > 1) by_part[threadIdx.x] = best, __syncthreads();
      if (part > 0 || i >= n_points) continue;
      for (int other = 1; other < n_parts; ++other) challenge(best, by_part[other * at_once + i]);
      labels[i] = best.index, potential += weights[i] * best.score;
    }
    return block_reduce(potential, Sum());
  }

  // For each centre, the weight of its points and then their weighted sum.
  __device__ void add_up(const Real* points, double* sums) const {
    if (n_dims >= kWarpSize) {
      for (int k = warp_index(); k < n_centres; k += warp_count()) {
        add_rows(k, points, sums + k * (1 + n_dims));
      }
      return;
    }
    for (int task = warp_index(); task < n_centres * ceil_div(n_dims, kPanel);
         task += warp_count()) {
      const int k = task % n_centres;
      add_panel(k, task / n_centres * kPanel, sums + k * (1 + n_dims));
    }
  }

 private:
  // The score is a squared distance, and the earlier centre wins a tie.
  __device__ static void challenge(Candidate<Real, int>& best, Candidate<Real, int> later) {
    if (Real(kTie) * later.score < best.score) best = later;
  }

  __device__ Candidate<Real, int> nearest(int i, int start, int stop) const {
    Candidate<Real, int> best = {infinity<Real>(), 0};
    for (int first = start; first < stop; first += kPanel) {
      Real distances[kPanel] = {};
#pragma unroll 4
      for (int j = 0; j < n_dims; ++j) {
        const Vector<Real, kPanel> entries = load_vector<kPanel>(panels + j * width() + first);
#pragma unroll
        for (int c = 0; c < kPanel; ++c)
          distances[c] += square(columns[j * stride + i] - entries[c]);
      }
#pragma unroll
      for (int c = 0; c < kPanel; ++c) {
        if (first + c < stop) challenge(best, {distances[c], first + c});
      }
    }
    return best;
  }

  // The whole warp calls this. It reads only the centre's own points, a column to a lane.
  __device__ void add_rows(int k, const Real* points, double* sums) const {
    for (int top = 0; top < n_dims; top += kPanel * kWarpSize) {
      const auto column = [&](int j) { return top + j * kWarpSize + lane_index(); };
      double panel[kPanel] = {}, weight = 0;
      for (int first = 0; first < n_points; first += kWarpSize) {
        const bool is_own = first + lane_index() < n_points && labels[first + lane_index()] == k;
        for (unsigned left = __ballot_sync(kAllLanes, is_own); left; left &= left - 1) {
          const Index i = first + __ffs(left) - 1;
          weight += weights[i];
#pragma unroll
          for (int j = 0; j < kPanel; ++j)
            panel[j] += weights[i] * points[i * n_dims + min(column(j), n_dims - 1)];
        }
      }
#pragma unroll
      for (int j = 0; j < kPanel; ++j) {
        if (column(j) < n_dims) sums[1 + column(j)] = panel[j];
      }
      if (column(0) == 0) sums[0] = weight;
    }
  }

  // The whole warp calls this, for the columns from `top` on.
  __device__ void add_panel(int k, int top, double* sums) const {
    double panel[kPanel] = {}, weight = 0;
#pragma unroll 4
    for (int i = lane_index(); i < n_points; i += kWarpSize) {
      const double share = labels[i] == k ? weights[i] : 0;
      weight += share;
#pragma unroll
      for (int j = 0; j < kPanel; ++j) {
        panel[j] += share * columns[min(top + j, n_dims - 1) * stride + i];
      }
    }
    weight = warp_reduce(weight, Sum());
    const double sum = warp_transposed_sum(panel);
    const int j = top + lane_index();
    if (lane_index() < kPanel && j < n_dims) sums[1 + j] = sum;
    if (j == 0) sums[0] = weight;
  }
};

__device__ inline double over_splits(const double* sums, int splits, Index width) {
  double total = 0;
#pragma unroll 8
  for (int split = 0; split < splits; ++split) total += sums[split * width];
  return total;
}

template <typename Real>
__global__ void __launch_bounds__(1024)
    lloyd(const Real* __restrict__ points,     // (sets, N, D)
          const double* __restrict__ weights,  // (sets, N)
          double* centres,                     // (runs, K, D)
          double* potentials,                  // (runs,)
          Index* labels,                       // (runs, N)
          double* history,  // (runs, rounds), all NaN; a round that moves the centres fills its own
          Real* columns,    // (runs, splits, D, size), scratch
          Real* panels,     // (runs, D, K rounded up to whole panels), scratch
          double* sums,     // (runs, splits, 1 + K (1 + D)), scratch
          Index n_points, Index n_dims, Index n_centres, Index tries, Index rounds, Index size,
          Index splits, Index first_phase, Index last_phase) {
  const Index run = blockIdx.x / splits, split = blockIdx.x % splits, first = split * size;
  const Index row = run / tries * n_points + first, width = 1 + n_centres * (1 + n_dims);
  const Share<Real> share = {weights + row,
                             labels + run * n_points + first,
                             columns + blockIdx.x * size * n_dims,
                             panels + run * n_dims * ceil_div(n_centres, Index(kPanel)) * kPanel,
                             int(min(n_points - first, size)),
                             int(size),
                             int(n_dims),
                             int(n_centres)};
  centres += run * n_centres * n_dims, history += run * rounds, sums += run * splits * width;
  // The blocks of a run share out the entries of its centres.
  const auto for_entries = [&](int count, auto visit) {
    for (int at = split * blockDim.x + threadIdx.x; at < count * n_dims;
         at += splits * blockDim.x) {
      visit(at / share.n_dims, at % share.n_dims);
    }
  };

  if (first_phase == 0) {
    share.transpose(points + row * n_dims);
    for_entries(share.width(), [&](int k, int j) {
      share.panels[j * share.width() + k] = k < n_centres ? Real(centres[k * n_dims + j]) : 0;
    });
  }
  for (int phase = max(first_phase, Index(1)); phase <= last_phase; ++phase) {
    __syncthreads();
    const int round = (phase - 1) / 2;
    if (round > 0 && isnan(history[round - 1])) return;
    if (phase % 2) {
      const double potential = share.assign();
      if (threadIdx.x == 0) sums[split * width] = potential;
      if (round < rounds) share.add_up(points + row * n_dims, sums + split * width + 1);
      continue;
    }
    const double potential = over_splits(sums, splits, width);
    const double before = round ? history[round - 1] : infinity<double>();
    const bool moves =
        round < rounds && potential > 0 && before - potential > kTolerance * potential;
    if (split == 0 && threadIdx.x == 0) (moves ? history[round] : potentials[run]) = potential;
    if (!moves) return;
    for_entries(n_centres, [&](int k, int j) {
      const double* own = sums + 1 + k * (1 + n_dims);
      const double weight = over_splits(own, splits, width);
      if (weight > 0) centres[k * n_dims + j] = over_splits(own + 1 + j, splits, width) / weight;
      share.panels[j * share.width() + k] = Real(centres[k * n_dims + j]);
    });
  }
}
