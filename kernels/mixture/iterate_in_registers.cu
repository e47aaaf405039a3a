// Up to `rounds` whole iterations of EM for small mixtures, each member until it stops.
//
// A block keeps its member's parameters in shared memory. If the rows are cut into several chunks,
// blocks claim those in the first round and keep them. After each round they meet, and each makes
// the same M-step; after the last, only the latest block does. A block waits only for chunks that
// running blocks hold, so the blocks need not be resident together.
//
// Launch: `chunks` blocks of K warps a member, and one round if that is over 32.
// Reference: mixture._reference.advance.

#include "common/grid.cuh"
#include "mixture/conclude.cuh"
#include "mixture/in_registers.cuh"

// A lane adds at most this many rows in the working precision before its sums go to float64.
constexpr int kSegmentRows = 2048 * kWarpSize;

// Of chunks. They start at zero.
struct Counters {
  unsigned claimed, finished;
};

// The chunks of one block. All its threads call these.
struct Chunks {
  Counters* counters;
  int count;
  unsigned owned = 0, left = 0;  // as bits
  int done = 0;                  // in this round

  // The next chunk of this round, or -1.
  __device__ int next(int round) {
    int chunk = done ? -1 : 0;
    if (count > 1 && round == 0) {
      chunk = from_thread_0([&] { return atomicAdd(&counters->claimed, 1); });
      if (chunk >= count) return -1;
      owned |= 1u << chunk % 32;
    } else if (count > 1) {
      chunk = __ffs(left) - 1;
      left &= left - 1;
    }
    done += chunk >= 0;
    return chunk;
  }

  // Ends the round. Returns whether this block was the last to.
  __device__ bool meet(int round, bool waits) {
    const unsigned amount = done, target = (round + 1) * count;
    done = 0, left = owned;
    if (count == 1) return true;
    return from_thread_0([&] { return arrive(&counters->finished, amount, target, waits); });
  }

  template <typename Act>
  __device__ static int from_thread_0(Act act) {
    __shared__ int result;
    __syncthreads();
    if (threadIdx.x == 0) result = act();
    __syncthreads();
    return result;
  }
};

// Size is even.
template <int Size>
__device__ void sum_chunks(const double* partials, int chunks, double* sums) {
  constexpr int kAtOnce = 24;
  for (int i = 2 * threadIdx.x; i < Size; i += 2 * blockDim.x) {
    Vector<double, 2> total = {};
#pragma unroll 1
    for (int first = 0; first < chunks; first += kAtOnce) {
      Vector<double, 2> pairs[kAtOnce];
#pragma unroll
      for (int c = 0; c < kAtOnce; ++c)
        pairs[c] = load_vector<2>(partials + min(first + c, chunks - 1) * Size + i);
#pragma unroll
      for (int c = 0; c < kAtOnce; ++c) {
        if (first + c < chunks) total = {total[0] + pairs[c][0], total[1] + pairs[c][1]};
      }
    }
    store_vector(sums + i, total);
  }
}

template <int Size>
__device__ void copy(const double* __restrict__ source, double* __restrict__ target) {
#pragma unroll 4
  for (int i = threadIdx.x; i < Size; i += blockDim.x) target[i] = source[i];
}

template <typename Stored, typename Real, int K, int D, bool Diagonal, bool Pooled, bool Weighted,
          int RowsPerLane, int Resident>
__global__ void __launch_bounds__(K* kWarpSize, Resident)
    iterate_in_registers(const Stored* __restrict__ x,          // (rows, D)
                         const double* __restrict__ weights,    // (entries,) or null
                         Member* members, double* parameters,   // (slots, size)
                         const double* __restrict__ variances,  // (slots, D) or null
                         double* history,                       // (slots, history_width)
                         double* partials,    // (members, 2, chunks, K (1 + M) rounded up to even)
                         Counters* counters,  // (launches, members)
                         Index history_width, Index first_counter, Index n_chunks, Index rounds,
                         Rule rule) {
  constexpr Layout layout = {K, D, Diagonal, Pooled};
  constexpr int kWidth = layout.sums_width(), kSums = ceil_div(K * kWidth, 2) * 2;
  constexpr int kSize = layout.size(), kTileRows = RowsPerLane * kWarpSize;
  __shared__ union {
    Exchange<Real, D, K, RowsPerLane> exchange;
    double proposal[kSize];
  } scratch;
  __shared__ __align__(16) double sums[kSums];
  __shared__ double current[kSize];
  __shared__ Report reports[K];
  __shared__ Member member;

  const unsigned position = blockIdx.x / unsigned(n_chunks);
  const Index slot = members[position].slot;
  if (threadIdx.x == 0) member = members[position];
  copy<kSize>(parameters + slot * kSize, current);
  __syncthreads();
  if (!member.waits()) return;

  const Mixture mixture(layout, current), proposed(layout, scratch.proposal);
  // A chunk is a run of whole tiles; only the last tile of the data is short.
  const Index share = ceil_div(ceil_div(member.n_rows, Index(kTileRows)), n_chunks) * kTileRows;
  Chunks chunks = {counters + first_counter + position, int(n_chunks)};
  const int k = warp_index();
  double* own_sums = sums + k * kWidth;

#pragma unroll 1
  for (int round = 0;; ++round) {
    double* by_chunk = partials + (2 * Index(position) + round % 2) * n_chunks * kSums;
#pragma unroll 1
    for (int chunk; (chunk = chunks.next(round)) >= 0;) {
      for (int i = threadIdx.x; i < kSums; i += blockDim.x) sums[i] = 0;
#pragma unroll 1
      for (Index row = chunk * share; row < min((chunk + 1) * share, member.n_rows);
           row += kSegmentRows) {
        const Index n_rows = min((chunk + 1) * share, member.n_rows) - row;
        accumulate_in_registers<Diagonal, Weighted>(
            x + (member.first_row + row) * D, weights + member.first_entry + row,
            member.weight_unit, int(min(n_rows, Index(kSegmentRows))), mixture, rule.mode != kSoft,
            scratch.exchange, own_sums);
        __syncthreads();
      }
      if (n_chunks > 1) copy<kSums>(sums, by_chunk + chunk * kSums);
    }
    if (chunks.done == 0) return;
    const bool final = round + 1 == rounds, last = chunks.meet(round, !final);
    if (final && !last) return;
    if (n_chunks > 1) sum_chunks<kSums>(by_chunk, int(n_chunks), sums);
    __syncthreads();

    if (lane_index() == 0) own_sums[0] += mixture.shift() * own_sums[1];
    if (member.stop == kRunning) {
      const Update<kWarpSize> propose = {mixture, proposed, sums,
                                         variances ? variances + member.slot * D : nullptr,
                                         rule.reg_covar};
      propose(k, reports + k, rule.mode == kLloyd, false);
    }
    __syncthreads();
    conclude(member, mixture, proposed, sums, reports, rule,
             last ? history + member.slot * history_width : nullptr);
    __syncthreads();
    if (member.waits() && !final) continue;
    if (last) copy<kSize>(current, parameters + member.slot * kSize);
    if (last && threadIdx.x == 0) members[position] = member;
    return;
  }
}
