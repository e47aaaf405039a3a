// Up to `rounds` whole iterations of EM for small mixtures, each member until it stops.
//
// A block keeps its member's parameters in shared memory. If the rows are cut into several chunks,
// blocks claim those in the first round and keep them. After each round every block collects all
// the chunks' sums and makes the same M-step; after the last, only the owner of chunk 0 does. A
// block waits only for chunks that running blocks hold, so they need not be resident together.
//
// Launch: `n_chunks` blocks of K warps a member, and one round if that is over 32.
// Reference: mixture._reference.advance.

#include "common/mailbox.cuh"
#include "mixture/conclude.cuh"
#include "mixture/in_registers.cuh"
#include "mixture/update_in_registers.cuh"

// A lane adds at most this many rows in the working precision before its sums go to float64.
constexpr int kSegmentRows = 2048 * kWarpSize;

// The chunks of one block. All its threads call `next`.
struct Chunks {
  unsigned* last_claimed;  // starts at -1
  int count;
  unsigned owned = 0, left = 0;  // as bits
  bool leads = false;

  // The next chunk of this round, or -1 and then the first of the next round.
  __device__ int next(int round) {
    if (count > 1 && round == 0) {
      __shared__ int claimed;
      __syncthreads();
      if (threadIdx.x == 0) claimed = atomicAdd(last_claimed, 1) + 1;
      __syncthreads();
      if (claimed >= count) return left = owned, -1;
      owned |= 1u << claimed % 32;
      leads |= claimed == 0;
      return claimed;
    }
    if (count == 1 && !leads) leads = owned = left = 1;
    const int chunk = __ffs(left) - 1;
    left = left ? left & left - 1 : owned;
    return chunk;
  }
};

template <int Size>
__device__ void copy(const double* __restrict__ source, double* __restrict__ target) {
#pragma unroll 4
  for (int i = threadIdx.x; i < Size; i += blockDim.x) target[i] = source[i];
}

// The M-step and the end of the pass. The whole block calls this, between barriers.
template <int K, int D, bool Diagonal, bool Pooled>
__device__ void maximise(Member& member, const Mixture& mixture, const double* sums,
                         const double* variances, const IterationRule& rule, double* history) {
  using Update = RowUpdate<K, D, Diagonal, Pooled>;
  __shared__ double pooled[Update::kTied ? Update::kWidth : 1];
  if constexpr (Update::kTied) Update::pool(sums, pooled);
  const bool moves = member.stop == kRunning && Update::works(),
             tolerant = tolerates_cancellation(member, rule);

  // The new shift is the mean of the old offsets, which is near enough and is known already.
  Summary all = {};
#pragma unroll
  for (int k = 0; k < K; ++k) {
    const double count = sums[k * Update::kWidth + 1];
    all.log_likelihood += sums[k * Update::kWidth];
    all.weight += count;
    all.shift += count > 0 ? count * mixture.offset(k) : 0;
  }
  all.log_likelihood += mixture.shift() * all.weight;
  Update update;
  if (moves) {
    all.shift = mixture.shift() + all.shift * (1 / all.weight);
    const double floor = rule.reg_covar * (variances ? variances[member.slot * D + update.i] : 1);
    update.propose(mixture, sums, pooled, all.weight, floor);
  }
  all.singular = __syncthreads_or(update.singular || (update.cancels && !tolerant));
  all.amplifies = !Diagonal && __syncthreads_or(update.amplifies);
  if (moves && all.sound(tolerant)) update.store(mixture, all.shift);
  if (threadIdx.x == blockDim.x - 1) conclude(member, all, rule, history);
}

template <typename Stored, typename Real, int K, int D, bool Diagonal, bool Pooled, bool Weighted,
          int RowsPerLane, int Resident>
__global__ void __launch_bounds__(K* kWarpSize, Resident)
    iterate_in_registers(const Stored* __restrict__ x,          // (rows, D)
                         const double* __restrict__ weights,    // (entries,) or null
                         Member* members, double* parameters,   // (slots, size)
                         const double* __restrict__ variances,  // (slots, D) or null
                         double* history,                       // (slots, history_width)
                         // All bits set, or null for one chunk. For each member: a counter, then
                         // (rounds, chunks, K (1 + M) rounded up to even).
                         double* mail, Index history_width, Index n_chunks, Index rounds,
                         IterationRule rule) {
  constexpr ParameterLayout layout = {K, D, Diagonal, Pooled};
  constexpr int kWidth = layout.sums_width(), kSums = ceil_div(K * kWidth, 2) * 2;
  constexpr int kSize = layout.size(), kTileRows = RowsPerLane * kWarpSize;
  __shared__ __align__(16) double sums[kSums];
  __shared__ __align__(16) double current[kSize];
  __shared__ Member member;

  const unsigned position = blockIdx.x / unsigned(n_chunks);
  if (threadIdx.x == 0) member = members[position];
  copy<kSize>(parameters + members[position].slot * kSize, current);
  __syncthreads();
  if (!member.waits()) return;

  const Mixture mixture(layout, current);
  // A chunk is a run of whole tiles; only the last tile of the data is short.
  const Index share = ceil_div(ceil_div(member.n_rows, Index(kTileRows)), n_chunks) * kTileRows;
  mail += position * (1 + rounds * n_chunks * kSums);
  Chunks chunks = {reinterpret_cast<unsigned*>(mail++), int(n_chunks)};

#pragma unroll 1
  for (int round = 0;; ++round, mail += n_chunks * kSums) {
#pragma unroll 1
    for (int chunk; (chunk = chunks.next(round)) >= 0;) {
      for (int i = threadIdx.x; i < kSums; i += blockDim.x) sums[i] = 0;
      const auto end = [&] { return min((chunk + 1) * share, member.n_rows); };
#pragma unroll 1
      for (Index row = chunk * share; row < end(); row += kSegmentRows) {
        accumulate_in_registers<Real, K, D, Diagonal, Weighted, RowsPerLane>(
            x + (member.first_row + row) * D, weights + member.first_entry + row,
            member.weight_unit, int(min(end() - row, Index(kSegmentRows))), mixture,
            rule.mode == kHard, sums + warp_index() * kWidth);
        __syncthreads();
      }
      if (n_chunks > 1) post<kSums>(sums, mail + chunk * kSums);
    }
    const bool final = round + 1 == rounds;
    if (!chunks.owned || (final && !chunks.leads)) return;
    if (n_chunks > 1) {
      __syncthreads();
      collect<kSums>(mail, int(n_chunks), sums);
      __syncthreads();
    }
    maximise<K, D, Diagonal, Pooled>(
        member, mixture, sums, variances, rule,
        chunks.leads ? history + member.slot * history_width : nullptr);
    __syncthreads();
    if (final || !member.waits()) break;
  }
  if (!chunks.leads) return;
  copy<kSize>(current, parameters + member.slot * kSize);
  if (threadIdx.x == 0) members[position] = member;
}
