// The forward recursion of the best path in float64 logs, for a dense matrix that fits in a block's
// registers. A task with a bad row is left to forward_in_logs.cu. See records.cuh.
//
// Launch: a block of 2 `Width` threads a task. `Width` is the states, rounded up to sixteens.
// Reference: hmm._reference.forward.

#include "common/block.cuh"
#include "hmm/emissions.cuh"

// Eight lanes share the sources of four states. That keeps a step's reads and shuffles few.
constexpr int kLanes = 8, kColumns = 4;

__device__ inline double larger(double a, double b) { return a > b ? a : b; }

template <int Width>
struct HeldMatrix {
  static constexpr int kSources = Width / kLanes;
  double logs[kSources][kColumns];

  // Two lanes have each state.
  __device__ static int state() { return threadIdx.x / kLanes * kColumns + threadIdx.x % kColumns; }
  __device__ static int source(int w) {
    return (w / 2 * kLanes + threadIdx.x % kLanes) * 2 + w % 2;
  }

  // A lane's columns are in an order that lets it always hand over the later half of them.
  __device__ HeldMatrix(const double* __restrict__ matrix, int n_states) {
#pragma unroll
    for (int at = 0; at < kSources * kColumns; ++at) {
      const int i = source(at / kColumns), j = state() ^ at % kColumns;
      logs[at / kColumns][at % kColumns] =
          max(i, j) < n_states ? matrix[i * n_states + j] : -infinity<double>();
    }
  }

  // The best way into this thread's state. The whole warp calls this.
  __device__ double predict(const double* joint) const {
    double best[kColumns];
#pragma unroll
    for (int w = 0; w < kSources; w += 2) {
      const Vector<double, 2> from = load_vector<2>(joint + source(w));
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const double pair = larger(from[0] + logs[w][c], from[1] + logs[w + 1][c]);
        best[c] = w ? larger(best[c], pair) : pair;
      }
    }
    for (int c = 0; c < 2; ++c)
      best[c] = larger(best[c], __shfl_xor_sync(kAllLanes, best[c + 2], 2));
    best[0] = larger(best[0], __shfl_xor_sync(kAllLanes, best[1], 1));
    return larger(best[0], __shfl_xor_sync(kAllLanes, best[0], kColumns));
  }
};

template <typename Real, typename Emission, int Width, int Keep>
__global__ void __launch_bounds__(2 * Width)
    best_in_block(const Task* __restrict__ tasks, Sizes sizes,
                  const typename Emission::Stored* __restrict__ observations,
                  const double* __restrict__ log_transitions,  // (models, S, S)
                  const double* __restrict__ entries,          // (entries, S)
                  double* __restrict__ totals,                 // (slots,)
                  double* __restrict__ ends,                   // (slots, S) or null
                  Real* __restrict__ table,                    // (rows, S) or null
                  const double* __restrict__ emissions, const double* __restrict__ shifts) {
  constexpr int kWarps = 2 * Width / kWarpSize;
  __shared__ double emitted[kWarpSize][Width + 1];
  __shared__ __align__(16) double joints[2][Width], tops[2][kWarps];
  const Task task = tasks[blockIdx.x];
  const int n_states = sizes.n_states, j = HeldMatrix<Width>::state();
  const bool writes = j < n_states && threadIdx.x % kLanes < kColumns;
  const Emission emission(observations, emissions, shifts, sizes, task.model);
  const HeldMatrix<Width> matrix(log_transitions + task.model * n_states * n_states, n_states);

  double predicted = j < n_states ? entries[task.entry * n_states + j] : -infinity<double>();
  double filtered = 0, level = 0, own_shifts = 0;
  bool bad = task.n_steps == 0;
  for (Index first = 0; first < task.n_steps; first += kWarpSize) {
    // A lane weighs a row under its warp's states, so that the warp reads one state's table at
    // once.
    const int count = min(task.n_steps - first, Index(kWarpSize));
    const Index row = task.first_row + first + min(lane_index(), count - 1);
    const Reading reading = emission.read(emission.fetch(row), row);
    bad |= reading.bad;
    if (int(threadIdx.x) < count) own_shifts += reading.shift;
    __syncwarp();
#pragma unroll 2
    for (int s = 16 * warp_index(); s < 16 * warp_index() + 16; ++s) {
      emitted[lane_index()][s] = s < n_states ? emission.log_density(reading.code, row, s) : 0;
    }
    __syncwarp();
#pragma unroll 1
    for (int t = 0; t < count; ++t) {
      const double joint = predicted + emitted[t][j];
      bad |= isnan(joint);
      if (threadIdx.x % kLanes < kColumns) joints[t % 2][j] = joint;
      double top = warp_reduce(joint, [](double a, double b) { return larger(a, b); });
      if (lane_index() == 0) tops[t % 2][warp_index()] = top;
      __syncthreads();
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) top = larger(top, tops[t % 2][warp]);
      level += top, filtered = joint - level_of(top);
      predicted = matrix.predict(joints[t % 2]) - level_of(top);
      if (Keep != kNothing && writes)
        table[(task.table_row + first + t) * n_states + j] = Real(filtered);
    }
  }
  const bool lost = __syncthreads_or(bad);
  own_shifts = warp_reduce(own_shifts, Sum());
  if (threadIdx.x == 0) totals[task.slot] = lost ? not_a_number<double>() : level + own_shifts;
  if (ends && writes) ends[task.slot * n_states + j] = task.last ? filtered : predicted;
}
