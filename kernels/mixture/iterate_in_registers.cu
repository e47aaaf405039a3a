// Up to `rounds` whole iterations of EM for small mixtures, each member until it stops.
//
// A member's rows are cut into chunks. Its blocks take (round, chunk) tasks in order from a
// counter, and the one that finishes a round's last chunk does the M-step. A block waits only for
// tasks that running blocks hold, so the blocks need not be resident together.
//
// Launch: `chunks` blocks of K warps a member. Reference: mixture._reference.advance.

#include "mixture/conclude.cuh"
#include "mixture/in_registers.cuh"

// A lane adds at most this many rows in the working precision before its sums go to float64.
constexpr int kSegmentRows = 2048 * kWarpSize;

// The tasks taken and finished, and the rounds published. They start at zero.
struct Counters {
  unsigned taken, finished, published, padding;
};

// One thread's hold on the counters of a member. A member with one chunk needs none.
struct Tasks {
  Counters* counters;
  unsigned chunks, rounds;
  unsigned next;

  __device__ void take() { next = chunks > 1 ? atomicAdd(&counters->taken, 1) : next + 1; }

  // Waits until the next task's round may start. Returns its chunk, or -1 if there is none.
  __device__ int await() const {
    const unsigned round = next / chunks;
    if (round >= rounds) return -1;
    if (chunks > 1) {
      while (*static_cast<volatile unsigned*>(&counters->published) < round) {
      }
      __threadfence();
    }
    return next % chunks;
  }

  // Returns whether that was the last chunk of its round.
  __device__ bool finish() {
    const unsigned round = next / chunks;
    if (chunks > 1) __threadfence();
    const bool last = chunks == 1 || atomicAdd(&counters->finished, 1) + 1 == (round + 1) * chunks;
    take();
    if (chunks > 1 && last) __threadfence();
    return last;
  }

  __device__ void publish(bool goes_on) const {
    if (chunks == 1) return;
    __threadfence();
    atomicAdd(&counters->published, goes_on ? 1 : rounds);
  }
};

// The whole block calls this. Size is even.
template <int Size>
__device__ void sum_chunks(const double* partials, int chunks, double* sums) {
  for (int i = 2 * threadIdx.x; i < Size; i += 2 * blockDim.x) {
    Vector<double, 2> total = {};
#pragma unroll 16
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const Vector<double, 2> pair = load_vector<2>(partials + chunk * Size + i);
      total[0] += pair[0];
      total[1] += pair[1];
    }
    store_vector(sums + i, total);
  }
}

template <typename Stored, typename Real, int D, int K, bool Diagonal, bool Weighted,
          int RowsPerLane, int Resident>
__global__ void __launch_bounds__(K* kWarpSize, Resident)
    iterate_in_registers(const Stored* __restrict__ x,          // (rows, D)
                         const double* __restrict__ weights,    // (entries,) or null
                         Member* members, double* parameters,   // (slots, size)
                         const double* __restrict__ variances,  // (slots, D) or null
                         double* partials,    // (members, chunks, K (1 + M) rounded up to even)
                         Counters* counters,  // (members,)
                         double* history,     // (slots, history_width)
                         Index history_width, Index pooled, Index chunks, Index rounds, Rule rule) {
  constexpr int kWidth = 1 + moment_count(D, Diagonal), kSums = ceil_div(K * kWidth, 2) * 2;
  constexpr int kTileRows = RowsPerLane * kWarpSize;
  __shared__ __align__(16) double sums[kSums];
  __shared__ double proposal[K * (D + 1 + 3 * (Diagonal ? D : D * D))];
  __shared__ Report reports[K];
  __shared__ Member member;
  __shared__ int chunk, last;

  const Index position = blockIdx.x / unsigned(chunks);
  const Layout layout = {K, D, Diagonal, pooled};
  const int k = warp_index();
  partials += position * chunks * kSums;
  Member& stored = members[position];
  Tasks tasks = {counters + position, unsigned(chunks), unsigned(rounds), ~0u};
  if (threadIdx.x == 0) tasks.take();

#pragma unroll 1
  while (true) {
    if (threadIdx.x == 0) {
      chunk = tasks.await();
      if (chunk >= 0) member = stored;
    }
    for (int i = threadIdx.x; i < kSums; i += blockDim.x) sums[i] = 0;
    __syncthreads();
    if (chunk < 0 || !member.waits()) return;
    const Mixture mixture(layout, parameters, member.slot);

    // A chunk is a run of whole tiles; only the last tile of the data is short.
    const Index share = ceil_div(ceil_div(member.n_rows, Index(kTileRows)), chunks) * kTileRows;
    const Index end = min((chunk + 1) * share, member.n_rows);
#pragma unroll 1
    for (Index row = chunk * share; row < end; row += kSegmentRows) {
      accumulate_in_registers<Real, D, K, Diagonal, Weighted, RowsPerLane>(
          x + (member.first_row + row) * D, weights + member.first_entry + row, member.weight_unit,
          int(min(end - row, Index(kSegmentRows))), mixture, rule.mode != kSoft, sums + k * kWidth);
      __syncthreads();
    }
    if (lane_index() == 0) sums[k * kWidth] += mixture.shift() * sums[k * kWidth + 1];
    __syncthreads();
    if (chunks > 1) {
      for (int i = threadIdx.x; i < kSums; i += blockDim.x) partials[chunk * kSums + i] = sums[i];
      __syncthreads();
    }
    if (threadIdx.x == 0) last = tasks.finish();
    __syncthreads();
    if (!last) continue;
    if (chunks > 1) sum_chunks<kSums>(partials, int(chunks), sums);
    __syncthreads();

    const Mixture proposed(layout, proposal);
    if (member.stop == kRunning) {
      const Update<kWarpSize> propose = {mixture, proposed, sums,
                                         variances ? variances + member.slot * D : nullptr,
                                         rule.reg_covar};
      propose(k, reports + k, rule.mode == kLloyd, false);
    }
    __syncthreads();
    conclude(member, stored, mixture, proposed, sums, reports, rule,
             history + member.slot * history_width);
    if (threadIdx.x == 0) tasks.publish(stored.waits());
  }
}
