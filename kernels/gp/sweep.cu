// A small GP's log marginal likelihood and its gradient, in one block.
//
// The matrix is dealt out cyclically to Side x Side threads, which keep its lower triangle in
// registers. Sweeping a pivot is a step of Gauss-Jordan elimination: what is not yet swept is the
// Schur complement that Cholesky's method would meet, and once all is swept the matrix is -K^-1.
//
// Launch: a block per task, of up to Side * Depth points. Reference: gp._dense.differentiate.

#include "gp/gradient.cuh"

template <typename Real, int Side, int Depth>
struct Sweep {
  static constexpr int kThreads = Side * Side, kCapacity = Side * Depth;

  struct Shared {
    // Registers cannot be indexed, so loops over the covariance pass a row of them through here.
    Real stage[Depth][kThreads];
    Real columns[2][kCapacity];
    Vector<Real, 2> pivots[2];  // the inverse, and the remaining target
    Real diagonal[kCapacity], alpha[kCapacity];
    bool seen[kCapacity];
  };

  Shared& shared;
  const int row = threadIdx.x / Side, column = threadIdx.x % Side;
  Real entries[Depth][Depth];  // [a][b], with b <= a, is at row + Side * a, column + Side * b
  Real target;                 // of point threadIdx.x

  template <bool ToStage>
  __device__ __forceinline__ void exchange(int band) {
#pragma unroll
    for (int a = 0; a < Depth; ++a) {
      if (a != band) continue;
#pragma unroll
      for (int b = 0; b <= a; ++b) {
        Real& staged = shared.stage[b][threadIdx.x];
        if constexpr (ToStage) staged = entries[a][b];
        if constexpr (!ToStage) entries[a][b] = staged;
      }
    }
  }

  template <typename Data>
  __device__ __forceinline__ void fill(const Data& training) {
#pragma unroll 1
    for (int a = 0; a < Depth; ++a) {
      const int i = row + Side * a;
#pragma unroll 1
      for (int b = 0; b <= a; ++b) {
        const int j = column + Side * b;
        Real entry = 0;
        if (shared.seen[i] && shared.seen[j]) {
          entry = training.covariance.value(training.point(i), training.point(j), false);
        }
        shared.stage[b][threadIdx.x] = i == j ? shared.diagonal[i] : entry;
      }
      exchange<false>(a);
    }
  }

  // Hands column k = place + Side * band to the block. Its entries are left zero, and its pivot is
  // handed over as -1, so that the same update serves them as serves all the others.
  __device__ __forceinline__ void publish(int band, int place) {
    Real* const published = shared.columns[place % 2];
    if (threadIdx.x == place + Side * band) shared.pivots[place % 2][1] = target, target = 0;
    if (column == place) {
      if (row == place) {
        shared.pivots[place % 2][0] = 1 / entries[band][band];
        entries[band][band] = -1;
      }
#pragma unroll
      for (int a = 0; a < Depth; ++a) {
        if (a >= band) published[row + Side * a] = entries[a][band], entries[a][band] = 0;
      }
    }
    if (row == place) {
#pragma unroll
      for (int b = 0; b < Depth; ++b) {
        if (b < band) published[column + Side * b] = entries[band][b];
        if (b <= band) entries[band][b] = 0;
      }
    }
  }

  __device__ __forceinline__ void update(const Real* published, Vector<Real, 2> pivot) {
    Real across[Depth];
#pragma unroll
    for (int a = 0; a < Depth; ++a) {
      across[a] = published[column + Side * a];
      const Real factor = published[row + Side * a] * pivot[0];
#pragma unroll
      for (int b = 0; b <= a; ++b) entries[a][b] -= factor * across[b];
    }
    if (threadIdx.x < kCapacity) target -= published[threadIdx.x] * pivot[0] * pivot[1];
  }

  // Returns the log marginal likelihood, or NaN if a pivot is lost. The whole block calls this.
  template <typename Data>
  __device__ __forceinline__ double invert(const Data& training, double jitter) {
    const int i = threadIdx.x, n_points = training.n_points;
    if (i < kCapacity) shared.diagonal[i] = training.diagonal(i, jitter);
    target = training.target(i);
    __syncthreads();
    fill(training);
    Vector<Real, 2> own = {1, 0};
#pragma unroll
    for (int band = 0; band < Depth; ++band) {
#pragma unroll 1
      for (int place = 0; place < min(Side, n_points - Side * band); ++place) {
        publish(band, place);
        __syncthreads();
        const Vector<Real, 2> pivot = shared.pivots[place % 2];
        if (i == place + Side * band) own = pivot;
        update(shared.columns[place % 2], pivot);
      }
    }
    double term = 0 * training.prior[kScale];
    if (training.sees(i)) {
      const double pivot = 1 / double(own[0]), squared = square(double(own[1])) * own[0];
      term = own[0] < infinity<Real>() && is_sound(Real(pivot), shared.diagonal[i], n_points)
                 ? log_likelihood_term(pivot, squared, training.prior[kScale])
                 : not_a_number<double>();
    }
    if (i < kCapacity) shared.alpha[i] = target;
    return block_reduce(term, Sum());
  }

  template <typename Data, typename Sums>
  __device__ __forceinline__ void contract(const Data& training, double jitter, Sums& gradient) {
#pragma unroll 1
    for (int a = 0; a < Depth; ++a) {
      const int i = row + Side * a;
      if (!shared.seen[i]) continue;
      exchange<true>(a);
#pragma unroll 1
      for (int b = 0, j = column; j <= i; ++b, j += Side) {
        if (!shared.seen[j]) continue;
        const Real entry = shared.alpha[i] * shared.alpha[j] + shared.stage[b][threadIdx.x];
        gradient.add(training.covariance, training.point(i), training.point(j), i == j, entry,
                     jitter);
      }
    }
  }
};

// Blocks per multiprocessor, if a thread gets registers for its entries and few more.
template <typename Real, int Side, int Depth>
constexpr int kSweeping = 65536 / (Side * Side) / (Depth * (Depth + 1) * sizeof(Real) / 8 + 56);

template <typename Stored, typename Real, int D, typename Covariance, int Side, int Depth>
__global__ void __launch_bounds__(Side* Side, kSweeping<Real, Side, Depth>)
    sweep(GP_PARAMETERS,
          double* __restrict__ summary,    // (all tasks, 2)
          double* __restrict__ gradients,  // (all tasks, 3 + kSize)
          Jitter jitter) {
  __shared__ typename Sweep<Real, Side, Depth>::Shared shared;
  const Task& task = tasks[blockIdx.x];
  const auto training = GP_TRAINING_OF(task);
  const int i = threadIdx.x;
  if (i < Side * Depth) shared.seen[i] = training.sees(i);
  if (!training.is_valid(i)) raise_flag(flag);

  Sweep<Real, Side, Depth> matrix = {shared};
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
