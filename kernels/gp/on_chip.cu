// A whole small GP in one block: covariances, factorisation, marginal likelihood and posterior.
//
// A thread keeps one row of the matrix in registers. Eliminating a column shifts the row left by
// one, so a short loop serves every column although registers cannot be indexed. The columns stay
// in shared memory, where each new point's row then meets them without any barrier.
//
// Launch: `blocks_per_member` blocks a member, with a thread per point of the capacity.
// Reference: gp._reference.solve.

#include "common/block.cuh"
#include "common/workspace.cuh"
#include "gp/problem.cuh"

// Rows shorten by this many entries at a time. Each length has a loop of its own, and a long row
// with many of them is slow to compile.
template <int Capacity>
constexpr int kPanel = Capacity <= 64 ? 8 : 16;

template <typename Real, int Capacity>
struct Row {
  static constexpr int kRun = kPanel<Capacity>;
  Real entries[Capacity];
  Real target, diagonal;  // what is left of them

  // The correlations of `point` with the (D, Capacity) staged points, in the first `width` entries.
  __device__ void correlate(const Training<Real>& training, const Real* point, const Real* staged,
                            int width) {
#pragma unroll
    for (int k = 0; k < Capacity; ++k) entries[k] = 0;
#pragma unroll 1
    for (int d = 0; d < (width > 0 ? training.n_dims : 0); ++d, staged += Capacity) {
      const Real own = point[d], scale = training.inverse_lengthscale(d);
#pragma unroll
      for (int first = 0; first < Capacity; first += kRun) {
        if (first >= width) break;
        const Vector<Real, kRun> others = load_vector<kRun>(staged + first);
#pragma unroll
        for (int k = 0; k < kRun; ++k) entries[first + k] += square((own - others[k]) * scale);
      }
    }
#pragma unroll
    for (int k = 0; k < Capacity; ++k) entries[k] = rbf(entries[k]);
  }

  // Eliminates the first entry. `column` holds the entries below the pivot; what lies past the last
  // point's is never written, and reaches only entries that are never used.
  template <int Width>
  __device__ void eliminate(const Real* column, Vector<Real, 2> pivot) {
    const Real factor = entries[0] * pivot[0];
    diagonal -= factor * entries[0];
    target -= factor * pivot[1];
#pragma unroll
    for (int first = 0; first < Width; first += 4) {
      const Vector<Real, 4> below = load_vector<4>(column + first);
#pragma unroll
      for (int k = first; k < first + 4 && k + 1 < Width; ++k) {
        entries[k] = entries[k + 1] - factor * below[k - first];
      }
    }
  }
};

template <int Width>
struct WidthOf {
  static constexpr int value = Width;
};

// Calls `step(WidthOf<width>, j, column)` for each column j, where width >= n_points - j.
template <int Width, int Panel = kPanel<Width>, typename Real, typename Step>
__device__ __forceinline__ void for_each_column(int n_points, Real* column, Step step, int j = 0) {
#pragma unroll 1
  for (; n_points - j > Width - Panel; ++j, column += Width) step(WidthOf<Width>(), j, column);
  if constexpr (Width > Panel) for_each_column<Width - Panel, Panel>(n_points, column, step, j);
}

template <typename Real, int Capacity>
struct Elimination {
  Vector<Real, 2>* pivots;  // (N,): the inverse, 0 for a dropped point; and its remaining target
  Real* columns;
  Real* staged;  // (D, Capacity)
  int n_points;

  __device__ void stage(const Training<Real>& training) const {
    if (threadIdx.x >= Capacity || n_points == 0) return;
    const Real* point = training.point(min(int(threadIdx.x), n_points - 1));
    for (int d = 0; d < training.n_dims; ++d) staged[d * Capacity + threadIdx.x] = point[d];
  }

  // Returns the log marginal likelihood, or NaN if a pivot is lost. The whole block calls this.
  __device__ double factor(const Training<Real>& training, double jitter) const {
    const int i = threadIdx.x, own = min(i, n_points - 1);
    // Only the lower triangle matters, so a warp is done once its own columns are.
    const int width = min(n_points, (warp_index() + 1) * kWarpSize);
    const bool seen = i < n_points && training.sees(i);
    const Real diagonal = seen ? Real(training.diagonal(i, jitter)) : 1;
    Row<Real, Capacity> row;
    row.correlate(training, training.point(own), staged, width);
    row.target = seen ? training.target(i) : 0;
    row.diagonal = diagonal;

    Real pivot = 1, remaining = 0;
    for_each_column<Capacity>(n_points, columns, [&](auto length, int j, Real* column) {
      if (i == j) {
        pivot = row.diagonal;
        remaining = row.target;
        pivots[j] = {seen ? fast_divide(Real(1), pivot) : 0, remaining};
      }
      if (i > j && i < n_points) column[i - j - 1] = row.entries[0];
      __syncthreads();
      if (j + 1 < width) row.template eliminate<decltype(length)::value>(column, pivots[j]);
    });

    double term = 0;
    if (seen) term = training.log_likelihood_term(pivot, square(double(remaining)) / pivot);
    if (seen && !training.is_sound(pivot, diagonal)) term = not_a_number<double>();
    return block_reduce(term, Sum());
  }

  __device__ void predict(const Training<Real>& training, const Real* point, bool factored,
                          Real& mean, Real& variance) const {
    Row<Real, Capacity> row;
    row.correlate(training, point, staged, n_points);
    row.target = 0;
    row.diagonal = 1;
    for_each_column<Capacity>(n_points, columns, [&](auto length, int j, Real* column) {
      row.template eliminate<decltype(length)::value>(column, pivots[j]);
    });
    training.store_posterior(-row.target, row.diagonal, factored, mean, variance);
  }
};

template <int Capacity>
constexpr int kThreads = ceil_div(Capacity, kWarpSize) * kWarpSize;

// Blocks per multiprocessor, if a thread gets registers for its row and few more.
constexpr int kSpareRegisters = 56;
template <typename Real, int Capacity>
constexpr int kResident =
    Capacity <= kWarpSize
        ? 1
        : 65536 * 4 / sizeof(Real) / kThreads<Capacity> / (Capacity + kSpareRegisters);

template <typename Real, int Capacity>
__global__ void __launch_bounds__(kThreads<Capacity>, kResident<Real, Capacity>)
    on_chip(GP_TRAINING_PARAMETERS,                                //
            const Real* __restrict__ x_new, Index x_new_step,      // (members or 1, M, D)
            Index n_new,                                           //
            Real* __restrict__ mean, Real* __restrict__ variance,  // (members, M)
            double* __restrict__ summary,                          // (members, 2)
            Index blocks_per_member, Index attempts, double first_jitter, double jitter_factor,
            int* flag) {
  __shared__ Vector<Real, 2> pivots[Capacity];
  const Index member = blockIdx.x / unsigned(blocks_per_member);
  const Index part = blockIdx.x % unsigned(blocks_per_member);
  const Training<Real> training = GP_TRAINING_OF(member);
  Real* const staged = dynamic_shared<Real>();
  const Elimination<Real, Capacity> elimination = {pivots, staged + n_dims * Capacity, staged,
                                                   int(n_points)};
  elimination.stage(training);
  bool suspect = threadIdx.x < n_points && !training.is_valid(threadIdx.x);
  __syncthreads();

  double jitter = 0, log_likelihood;
#pragma unroll 1
  for (int attempt = 1;; ++attempt) {
    log_likelihood = elimination.factor(training, jitter);
    if (!isnan(log_likelihood)) break;
    suspect = true;
    if (attempt >= attempts) break;
    jitter = max(first_jitter, jitter * jitter_factor);
  }
  if (part == 0 && threadIdx.x == 0)
    store_vector<2>(summary + 2 * member, {log_likelihood, jitter});

#pragma unroll 1
  for (Index m = part * blockDim.x + threadIdx.x; m < n_new; m += blocks_per_member * blockDim.x) {
    const Real* point = x_new + (member * x_new_step * n_new + m) * n_dims;
    const Index at = member * n_new + m;
    suspect |= !training.is_finite(point);
    elimination.predict(training, point, !isnan(log_likelihood), mean[at], variance[at]);
  }
  if (suspect) raise_flag(flag);
}
