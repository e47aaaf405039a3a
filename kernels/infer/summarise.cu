// The mean, deviation, central 95% interval, R-hat and effective sample sizes of each entry's
// draws.
//
// Launch: blocks that take turns over the members' entries. Reference: infer._reference.summarise,
// and so _fitting.diagnostics.

#include "common/block.cuh"
#include "common/workspace.cuh"

struct Summary {
  enum {
#include "gpustats.infer._records:Summary"
  };
};

template <typename Visit>
__device__ void block_each(Index n, Visit visit) {
  for (Index i = threadIdx.x; i < n; i += blockDim.x) visit(i);
  __syncthreads();
}

template <typename Term>
__device__ double block_total(Index n, Term term) {
  double own = 0;
  for (Index i = threadIdx.x; i < n; i += blockDim.x) own += term(i);
  return block_reduce(own, Sum());
}

// Some numbers in order. All the threads of a block call `fill`, and each may then read.
struct Sorted {
  double* values;
  Index n;

  template <typename Value>
  __device__ void fill(Index count, Value value) {
    Index padded = 1;
    while (padded < count) padded *= 2;
    __syncthreads();
    n = count;
    block_each(padded, [&](Index i) { values[i] = i < n ? value(i) : infinity<double>(); });
    for (Index run = 2; run <= padded; run *= 2) {
      for (Index gap = run / 2; gap > 0; gap /= 2) {
        block_each(padded / 2, [&](Index pair) {
          const Index i = 2 * pair - (pair & (gap - 1));
          const double a = values[i], b = values[i + gap];
          if ((a > b) == !(i & run)) values[i] = b, values[i + gap] = a;
        });
      }
    }
  }

  __device__ double quantile(double share) const {
    const Index below = Index(share * (n - 1));
    const double low = values[below], high = values[min(below + 1, n - 1)];
    // A fused multiply-add can leave the fraction just below zero.
    return low + max(share * (n - 1) - below, 0.0) * (high - low);
  }

  // How many are below x, plus how many are not above it. That is twice its mean rank, less 1.
  __device__ Index place(double x) const { return count<false>(x) + count<true>(x); }

  template <bool Equal>
  __device__ Index count(double x) const {
    Index low = 0, high = n;
    while (low < high) {
      const Index middle = (low + high) / 2;
      if (values[middle] < x || (Equal && values[middle] == x)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

// The halves of the chains, each less its own mean. All the threads of a block call each method.
struct Halves {
  double *values, *means;
  Index count, length;
  double within, total;

  template <typename Value>
  __device__ void fill(Value value) {
    block_each(count * length, [&](Index i) { values[i] = value(i); });
    for (Index half = warp_index(); half < count; half += warp_count()) {
      double own = 0;
      for (Index t = lane_index(); t < length; t += kWarpSize) own += values[half * length + t];
      own = warp_reduce(own, Sum()) / length;
      for (Index t = lane_index(); t < length; t += kWarpSize) values[half * length + t] -= own;
      if (lane_index() == 0) means[half] = own;
    }
    __syncthreads();
    const double mean = block_total(count, [&](Index half) { return means[half]; }) / count;
    const double between =
        block_total(count, [&](Index half) { return square(means[half] - mean); });
    const double spread = covariance(0);
    within = spread * length / (length - 1), total = spread + between / (count - 1);
  }

  __device__ double covariance(Index lag) const {
    double own = 0;
    for (Index half = 0; half < count; ++half) {
      const double* chain = values + half * length;
      for (Index t = threadIdx.x; t + lag < length; t += blockDim.x)
        own += chain[t] * chain[t + lag];
    }
    return block_reduce(own, Sum()) / (count * length);
  }

  __device__ double r_hat() const { return sqrt(total / within); }

  __device__ double effective_size() const {
    const double size = double(count * length);
    if (total == 0) return size;
    const auto correlation = [&](Index lag) { return 1 - (within - covariance(lag)) / total; };
    double summed = 0, least = infinity<double>(), even = 1;
    for (Index pair = 0; pair < (length - 3) / 2; even = correlation(2 * ++pair)) {
      const double both = even + correlation(2 * pair + 1);
      if (both <= 0) break;
      summed += least = min(least, both);
    }
    return size / max(2 * summed - 1 + max(even, 0.0), 1 / log10(size));
  }
};

template <bool OnChip>
__global__ void summarise_draws(
    const double* __restrict__ draws,   // (members, chains, n_draws, width)
    const double* __restrict__ scores,  // normal, by Sorted::place
    double* __restrict__ summaries,     // (members, size, Summary)
    Index n_tasks, Index size, Index width, Index n_chains, Index n_draws, unsigned char* buffer,
    Index block_bytes) {
  double* memory = block_workspace<double, OnChip>(buffer, block_bytes);
  const Index n = n_chains * n_draws, length = n_draws / 2, n_split = 2 * n_chains * length;
  Halves halves = {memory, memory + n_split, 2 * n_chains, length};
  Sorted sorted = {halves.means + halves.count};
  for (Index task = blockIdx.x; task < n_tasks; task += gridDim.x) {
    const double* own = draws + task / size * n * width + task % size;
    const auto draw = [&](Index i) { return own[i * width]; };
    const auto split = [&](Index i) {
      const Index half = i / length;
      return draw(half / 2 * n_draws + half % 2 * (n_draws - length) + i % length);
    };
    double found[Summary::kCount];
    for (double& each : found) each = not_a_number<double>();
    const double mean = found[Summary::kMean] = block_total(n, draw) / n;
    if (!isnan(mean)) {
      found[Summary::kSd] =
          sqrt(block_total(n, [&](Index i) { return square(draw(i) - mean); }) / n);
      sorted.fill(n, draw);
      found[Summary::kLower] = sorted.quantile(0.025),
      found[Summary::kUpper] = sorted.quantile(0.975);
    }
    if (!isnan(mean) && length >= 2) {
      for (int side = 0; side < 2; ++side) {
        const double cut = sorted.quantile(side ? 0.95 : 0.05);
        halves.fill([&](Index i) { return double(split(i) <= cut); });
        found[Summary::kEssTail] = min(found[Summary::kEssTail], halves.effective_size());
      }
      if (n_split < n) sorted.fill(n_split, split);
      halves.fill([&](Index i) { return scores[sorted.place(split(i))]; });
      const double bulk = halves.r_hat();
      found[Summary::kEssBulk] = halves.effective_size();
      const double median = (sorted.values[n_split / 2 - 1] + sorted.values[n_split / 2]) / 2;
      const auto folded = [&](Index i) { return fabs(split(i) - median); };
      sorted.fill(n_split, folded);
      halves.fill([&](Index i) { return scores[sorted.place(folded(i))]; });
      found[Summary::kRHat] = max(bulk, halves.r_hat());
    }
    for (int j = 0; j < Summary::kCount && threadIdx.x == 0; ++j) {
      summaries[task * Summary::kCount + j] = found[j];
    }
  }
}
