// A small GP's log marginal likelihood and its gradient, in one block.
//
// The warps keep the matrix's lower triangle in registers, as tiles of 16 x 8. Sweeping a pivot is
// a step of Gauss-Jordan elimination: what is not yet swept is the Schur complement that Cholesky's
// method would meet, and once all is swept the matrix is -K^-1. Eight pivots are swept within their
// own *panel* of columns, and then one product brings each tile up to date.
//
// Launch: a block per task of up to `Capacity` points, with a warp for every 16.
// Reference: gp._dense.differentiate.

#include "common/tensor_cores64.cuh"
#include "gp/gradient.cuh"

constexpr int kPanel = 8;

template <typename Real, int Capacity>
struct Sweep {
  static constexpr int kBands = Capacity / 16, kSlots = kBands + 1, kThreads = kBands * kWarpSize;
  using Tile = Vector<Real, 4>;  // a lane's part, laid out as C of common/tensor_cores.cuh

  struct Shared {
    Tile stage[kThreads];  // Registers cannot be indexed, so loops pass a tile through here.
    Vector<Real, kPanel> panel[Capacity + kPanel];  // and then -I
    Vector<Real, kPanel> swept[Capacity];           // each column as it was in its turn
    Vector<Real, kPanel> targets;                   // of the panel's pivots
    Real inverses[Capacity], remainders[Capacity];  // each pivot's, and what was left of its target
    Real diagonal[Capacity], alpha[Capacity];
    int sources[Capacity];  // the point itself if it is seen, and else any that is, or -1
  };

  Shared& shared;
  Tile tiles[kSlots];
  const int warp =
      __shfl_sync(kAllLanes, warp_index(), 0);  // Now the compiler knows it is uniform.
  // In a panel the first eight lanes of a warp repeat the pivots' rows. Each other has a point.
  const int point =
      lane_index() < kPanel ? Capacity : warp * (kWarpSize - kPanel) + lane_index() - kPanel;
  Real target;

  // Warp w has the even tiles of band w, and then the odd ones of the band as far from the end.
  __device__ int top(int slot) const { return 16 * (slot <= warp ? warp : kBands - 1 - warp); }
  __device__ int left(int slot) const { return slot <= warp ? 16 * slot : 16 * (slot - warp) - 8; }
  __device__ int row(int slot, int e) const { return top(slot) + e / 2 * 8 + lane_row(); }
  __device__ int column(int slot, int e) const { return left(slot) + 2 * lane_column() + e % 2; }

  template <bool ToStage>
  __device__ __forceinline__ void exchange(int chosen) {
    __syncwarp();  // These two keep the compiler from choosing among the registers after all.
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (slot != chosen) continue;
      if constexpr (ToStage) shared.stage[threadIdx.x] = tiles[slot];
      if constexpr (!ToStage) tiles[slot] = shared.stage[threadIdx.x];
    }
    __syncwarp();
  }

  // Calls `visit(e, i, j, counts, point i, point j)` for a tile's entries. One counts if it is in
  // the lower triangle and both points are seen. Cheap covariances are worked out four at a time.
  template <typename Data, typename Visit>
  __device__ __forceinline__ void for_entries(const Data& training, int slot, Visit visit) const {
    if (top(slot) >= training.n_points || shared.sources[0] < 0) return;
#pragma unroll(decltype(training.covariance)::kCost <= 48 ? 4 : 1)
    for (int e = 0; e < 4; ++e) {
      const int i = row(slot, e), j = column(slot, e), a = shared.sources[i], b = shared.sources[j];
      visit(e, i, j, j <= i && a == i && b == j, training.point(a), training.point(b));
    }
  }

  template <typename Data>
  __device__ __forceinline__ void fill(const Data& training) {
#pragma unroll 1
    for (int slot = 0; slot < kSlots; ++slot) {
      Tile own;
#pragma unroll
      for (int e = 0; e < 4; ++e)
        own[e] = row(slot, e) == column(slot, e) ? shared.diagonal[row(slot, e)] : 0;
      for_entries(training, slot, [&](int e, int i, int j, bool counts, auto a, auto b) {
        const Real entry = training.covariance.value(a, b, false);
        own[e] = counts && j < i ? entry : own[e];
      });
      shared.stage[threadIdx.x] = own;
      exchange<false>(slot);
    }
  }

  // Hands the columns from `first` on to the block, and leaves their entries zero.
  __device__ __forceinline__ void publish(int first) {
    if (unsigned(point - first) < kPanel) shared.targets[point - first] = target;
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (left(slot) != first && top(slot) != first / 16 * 16) continue;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Real* const pair = &tiles[slot][2 * half];
        const int upper = top(slot) + 8 * half, i = row(slot, 2 * half), j = column(slot, 0);
        if (left(slot) == first && upper >= first) {
          store_vector<2>(&shared.panel[i][j - first], {pair[0], pair[1]});
          pair[0] = pair[1] = 0;
        } else if (upper == first && left(slot) < first) {
          shared.panel[j][i - first] = pair[0], shared.panel[j + 1][i - first] = pair[1];
          pair[0] = pair[1] = 0;
        }
      }
    }
  }

  // A pivot's own row starts again from zero, with the pivot as -1, so that the same update serves
  // it as serves all the others. The whole warp calls this.
  __device__ __forceinline__ void sweep_panel(int first) {
    const bool repeats = lane_index() < kPanel, is_pivot = unsigned(point - first) < kPanel;
    const int i = repeats ? first + lane_index() : min(point, Capacity - 1);
    Vector<Real, kPanel> entries = shared.panel[is_pivot ? Capacity + i - first : i];
    Real remainder = repeats ? shared.targets[lane_index()] : is_pivot ? 0 : target;
    Vector<Real, 2> own = {};
#pragma unroll
    for (int k = 0; k < kPanel; ++k) {
      const Real inverse = ordinary_reciprocal(__shfl_sync(kAllLanes, entries[k], k));
      const Real of_pivot = __shfl_sync(kAllLanes, remainder, k), factor = entries[k] * inverse;
      if (lane_index() == k) own = {inverse, of_pivot};
#pragma unroll
      for (int j = k + 1; j < kPanel; ++j)
        entries[j] -= factor * __shfl_sync(kAllLanes, entries[k], j);
      remainder -= factor * of_pivot;
    }
    if (threadIdx.x < kPanel) shared.inverses[i] = own[0], shared.remainders[i] = own[1];
    if (point < Capacity) shared.swept[point] = entries, target = remainder;
  }

  // Takes swept diag(inverses) swept' from each tile. The whole warp calls this.
  __device__ __forceinline__ void update(int first) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
    if constexpr (sizeof(Real) == 8) {
      const auto pair = [&](const Vector<Real, kPanel>& own) {
        return load_vector<2>(own.values + 2 * lane_column());
      };
      const auto inverses = load_vector<2>(shared.inverses + first + 2 * lane_column());
      double factors[4];
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        if (slot == 0 || slot == warp + 1) {
          __syncwarp();  // This keeps the branch, where a choice of each entry would cost more.
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const auto own = pair(shared.swept[row(slot, 2 * half)]);
            factors[half] = -own[0] * inverses[0], factors[2 + half] = -own[1] * inverses[1];
          }
        }
        mma(tiles[slot].values, factors, pair(shared.swept[left(slot) + lane_row()]).values);
      }
      return;
    }
#endif
    constexpr int kRun = 16 / sizeof(Real);
#pragma unroll 1
    for (int k = 0; k < kPanel; k += kRun) {
      const auto inverses = load_vector<kRun>(&shared.inverses[first + k]);
      Vector<Real, kRun> factors[2];
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
#pragma unroll
        for (int half = 0; half < 2 && (slot == 0 || slot == warp + 1); ++half) {
          factors[half] = load_vector<kRun>(&shared.swept[row(slot, 2 * half)][k]);
#pragma unroll
          for (int c = 0; c < kRun; ++c) factors[half][c] *= inverses[c];
        }
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const auto across = load_vector<kRun>(&shared.swept[column(slot, e)][k]);
#pragma unroll
          for (int c = 0; c < kRun; ++c) tiles[slot][e] -= factors[e / 2][c] * across[c];
        }
      }
    }
  }

  // Returns the log marginal likelihood, or NaN if a pivot is lost. The whole block calls this.
  template <typename Data>
  __device__ __forceinline__ double invert(const Data& training, double jitter) {
    const int n_points = training.n_points;
    if (point < Capacity) shared.diagonal[point] = training.diagonal(point, jitter);
    __syncthreads();
    fill(training);
    target = training.target(point);
#pragma unroll 1
    for (int first = 0; first < n_points; first += kPanel) {
      publish(first);
      __syncthreads();
      if (warp * (kWarpSize - kPanel) < Capacity) sweep_panel(first);
      __syncthreads();
      update(first);
    }
    double term = 0 * training.prior[kScale];
    if (training.sees(point)) {
      const Real own_inverse = shared.inverses[point];
      const double pivot = 1 / double(own_inverse);
      const double squared = square(double(shared.remainders[point])) * own_inverse;
      term =
          own_inverse < infinity<Real>() && is_sound(Real(pivot), shared.diagonal[point], n_points)
              ? log_likelihood_term(pivot, squared, training.prior[kScale])
              : not_a_number<double>();
    }
    if (point < Capacity) shared.alpha[point] = target;
    return block_reduce(term, Sum());
  }

  template <typename Data, typename Sums>
  __device__ __forceinline__ void contract(const Data& training, double jitter, Sums& gradient) {
#pragma unroll 1
    for (int slot = 0; slot < kSlots; ++slot) {
      exchange<true>(slot);
      const Tile own = shared.stage[threadIdx.x];
      for_entries(training, slot, [&](int e, int i, int j, bool counts, auto a, auto b) {
        const Real entry = shared.alpha[i] * shared.alpha[j] + own[e];
        gradient.add(training.covariance, a, b, i == j, counts ? entry : 0, jitter);
      });
    }
  }
};

// Blocks per multiprocessor, if a thread gets registers for its entries and few more.
template <typename Real, int Capacity>
constexpr int kRoomFor = 65536 / (2 * Capacity) / ((Capacity / 16 + 1) * sizeof(Real) + 56);

template <typename Stored, typename Real, int D, typename Covariance, int Capacity>
__global__ void __launch_bounds__(2 * Capacity,
                                  kRoomFor<Real, Capacity> ? kRoomFor<Real, Capacity> : 1)
    sweep(GP_PARAMETERS,
          double* __restrict__ summary,    // (all tasks, 2)
          double* __restrict__ gradients,  // (all tasks, 3 + kSize)
          Jitter jitter) {
  __shared__ typename Sweep<Real, Capacity>::Shared shared;
  const Task& task = tasks[blockIdx.x];
  const auto training = GP_TRAINING_OF(task);
  const int i = threadIdx.x;
  int source = i;
  for (int next = 0; i < Capacity && !training.sees(source); ++next) {
    if ((source = next < training.n_points ? next : -1) < 0) break;
  }
  if (i < Capacity) shared.sources[i] = source;
  if (i < kPanel * kPanel)
    shared.panel[Capacity + i / kPanel][i % kPanel] = -(i / kPanel == i % kPanel);
  if (!training.is_valid(i)) raise_flag(flag);

  Sweep<Real, Capacity> matrix = {shared};
  const Vector<double, 2> outcome =
      jitter.until_sound([&](double amount) { return matrix.invert(training, amount); });
  if (i == 0) {
    store_vector(summary + 2 * task.index, outcome);
    if (isnan(outcome[0]) || outcome[1] > 0) raise_flag(flag);
  }
  Gradient<Real, Covariance> gradient;
  matrix.contract(training, outcome[1], gradient);
  gradient.store(training.prior, matrix.target, outcome[0],
                 gradients + task.index * training.kWidth, flag);
}
