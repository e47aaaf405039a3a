// A whole small GP in one block: covariances, factorisation, marginal likelihood and posterior.
//
// A thread keeps one row of the matrix in registers. Eliminating a column shifts the row left by
// one, so a short loop serves every column although registers cannot be indexed. The columns stay
// in shared memory, where each new point's row then meets them without any barrier.
//
// Launch: any blocks that screen the call's data, which spares a small call a launch. Then
// `blocks_per_task` blocks a task, with a thread per point of the capacity.
// Reference: gp._dense.factor and gp._dense.predict.

#include "common/block.cuh"
#include "common/workspace.cuh"
#include "gp/covariances.cuh"
#include "gp/screening.cuh"

// Rows shorten by this many entries at a time. Each length has a loop of its own, and a long row
// with many of them is slow to compile.
template <int Capacity>
constexpr int kPanel = Capacity <= 64 ? 8 : 16;

template <typename Real, int Capacity>
struct Row {
  Real entries[Capacity];
  Real target, diagonal;  // what is left of them

  // The covariances of `own` with the staged points, in the first `width` entries. Only a cheap
  // covariance is spelled out for every entry, which saves moving them into place but is slow to
  // compile.
  template <int D, typename Covariance, typename Stored>
  __device__ __forceinline__ void fill(const Covariance& covariance, const Values<Stored, D>& own,
                                       const Stored* staged, int width) {
    constexpr bool kCheap = sizeof(Stored) == 4 && Capacity <= 64 && Covariance::kCost <= 21;
    constexpr int kRun = Covariance::kCost <= 48 ? 8 : 4;
#pragma unroll
    for (int k = 0; k < Capacity; ++k) entries[k] = 0;
#pragma unroll(kCheap ? Capacity / kRun : 1)
    for (int first = 0; first < Capacity; first += kRun) {
      if (first >= width) break;
      Real run[kRun];
#pragma unroll
      for (int k = 0; k < kRun; ++k) {
        run[k] = covariance.value(own, Values<Stored, D>(staged + (first + k) * D), false);
      }
#pragma unroll
      for (int k = 0; k < Capacity; ++k) {
        if (k - k % kRun == first) entries[k] = run[k % kRun];
      }
    }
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

template <typename Stored, typename Real, int D, typename Covariance, int Capacity>
struct Elimination {
  using Point = Values<Stored, D>;
  const Training<Stored, Real, D, Covariance>& training;
  Vector<Real, 2>* pivots;  // (N,): the inverse, 0 for a dropped point; and its remaining target
  Stored* staged;           // (Capacity, D)
  Real* columns;

  __device__ void stage() const {
    for (int at = threadIdx.x; at < Capacity * D; at += blockDim.x) {
      staged[at] = at < training.n_points * D ? training.x[at] : 0;
    }
  }

  // Returns the log marginal likelihood, or NaN if a pivot is lost. The whole block calls this.
  __device__ __forceinline__ double factor(double jitter) const {
    const int i = threadIdx.x, n_points = training.n_points;
    // Only the lower triangle matters, so a warp is done once its own columns are.
    const int width = min(n_points, (warp_index() + 1) * kWarpSize);
    const bool seen = training.sees(i);
    const Real diagonal = training.diagonal(i, jitter);
    Row<Real, Capacity> row;
    row.fill(training.covariance, Point(staged + min(i, Capacity - 1) * D), staged, width);
    row.target = training.target(i);
    row.diagonal = diagonal;

    Real pivot = 1, remaining = 0;
    for_each_column<Capacity>(n_points, columns, [&](auto length, int j, Real* column) {
      if (i == j) {
        pivot = row.diagonal;
        remaining = row.target;
        pivots[j] = {seen ? fast_divide(Real(1), pivot) : 0, seen ? remaining : 0};
      }
      if (i > j && i < n_points) column[i - j - 1] = row.entries[0];
      __syncthreads();
      if (j + 1 < width) row.template eliminate<decltype(length)::value>(column, pivots[j]);
    });

    const double scale = training.prior[kScale];
    double term = 0 * scale;
    if (seen) term = log_likelihood_term(pivot, square(double(remaining)) / pivot, scale);
    if (seen && !is_sound(pivot, diagonal, n_points)) term = not_a_number<double>();
    return block_reduce(term, Sum());
  }

  // Cholesky's factor (size, size) and the whitened targets. The whole block calls this.
  __device__ void store(Real* factor, Real* whitened, int size) const {
    const int i = threadIdx.x;
    const bool seen = training.sees(i);
    const Real inverse_root = seen ? sqrt(pivots[i][0]) : 1;
#pragma unroll 1
    for (int row = 0; row < size && i < size; ++row) {
      factor[row * size + i] = row == i ? 1 / inverse_root : 0;
    }
    if (i < size) whitened[i] = seen ? pivots[i][1] * inverse_root : 0;
    __syncthreads();
    const Real* column = columns;
#pragma unroll 1
    for (int j = 0; seen && j < i; ++j) {
      factor[i * size + j] = column[i - j - 1] * sqrt(pivots[j][0]);
      column += ceil_div(training.n_points - j, kPanel<Capacity>) * kPanel<Capacity>;
    }
  }

  // `unit` is that of the targets, or NaN.
  __device__ __forceinline__ void predict(const Point& point, double unit, Real& mean,
                                          Real& variance) const {
    Row<Real, Capacity> row;
    row.fill(training.covariance, point, staged, training.n_points);
    row.target = 0;
    row.diagonal = training.covariance.value(point, point, true);
    for_each_column<Capacity>(training.n_points, columns, [&](auto length, int j, Real* column) {
      row.template eliminate<decltype(length)::value>(column, pivots[j]);
    });
    mean = Real(training.prior[kMean] - row.target * unit);
    variance = Real((row.diagonal < 0 ? 0 : row.diagonal) * square(unit));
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

template <typename Stored, typename Real, int D, typename Covariance, int Capacity>
__global__ void __launch_bounds__(kThreads<Capacity>, kResident<Real, Capacity>)
    on_chip(GP_PARAMETERS,
            const Stored* __restrict__ x_new,  // (rows, D)
            Real* __restrict__ mean,           // (all new points, n_outputs)
            Real* __restrict__ variance,       // likewise
            Real* factors,                     // (tasks, size, size) or null
            Real* __restrict__ whitened,       // (tasks, 1, size) or null
            double* __restrict__ summary,      // (all tasks, 2)
            Index size, Index blocks_per_task, Jitter jitter, Screening screening) {
  __shared__ Vector<Real, 2> pivots[Capacity];
  if (blockIdx.x < screening.n_blocks(D)) return screening.run(x, y, D, flag);
  const Index position = (blockIdx.x - screening.n_blocks(D)) / unsigned(blocks_per_task);
  const Index part = (blockIdx.x - screening.n_blocks(D)) % unsigned(blocks_per_task);
  const Task& task = tasks[position];
  if (part > 0 && part * blockDim.x >= task.n_new) return;
  const auto training = GP_TRAINING_OF(task);
  Stored* const staged = dynamic_shared<Stored>();
  const Elimination<Stored, Real, D, Covariance, Capacity> elimination = {
      training, pivots, staged, reinterpret_cast<Real*>(staged + Capacity * D)};
  elimination.stage();
  bool suspect = !training.is_valid(threadIdx.x);
  __syncthreads();

  const Vector<double, 2> outcome =
      jitter.until_sound([&](double amount) { return elimination.factor(amount); });
  suspect |= isnan(outcome[0]) || outcome[1] > 0;
  if (part == 0 && threadIdx.x == 0) store_vector(summary + 2 * task.index, outcome);
  if (factors) {
    elimination.store(factors + position * size * size, whitened + position * size, size);
  }

  const double unit = isnan(outcome[0]) ? outcome[0] : 1 / training.prior[kScale];
#pragma unroll 1
  for (Index m = part * blockDim.x + threadIdx.x; m < task.n_new;
       m += blocks_per_task * blockDim.x) {
    const Stored* point = x_new + (task.first_new + m) * D;
    const Index at = task.first_result + m * n_outputs;
    suspect |= !is_finite<Stored, D>(point);
    elimination.predict(Values<Stored, D>(point), unit, mean[at], variance[at]);
  }
  if (suspect) raise_flag(flag);
}
