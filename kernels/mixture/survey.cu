// What a member's rows and weights hold: see Survey in mixture/_records.py.
//
// Launch: `splits` blocks of 256 threads a member, each with a run of rows.
// Reference: mixture._reference.survey.

#include "common/block.cuh"
#include "mixture/records.cuh"

constexpr int kThreads = 256;

// Total weight, rows with weight, largest weight, most entries missing from a row, any bad value.
template <typename Stored>
__device__ void survey_rows(const Stored* x, const double* weights, Index n_rows, Index n_dims,
                            double* out) {
  double total = 0, counted = 0, heaviest = 0, most_missing = 0, bad = 0;
  for (Index row = threadIdx.x; row < n_rows; row += kThreads) {
    const double weight = weights ? weights[row] : 1;
    int missing = 0;
    bool odd = !(weight >= 0) || isinf(weight);
#pragma unroll 4
    for (Index j = 0; j < n_dims; ++j) {
      missing += isnan(x[row * n_dims + j]);
      odd |= isinf(x[row * n_dims + j]);
    }
    total += weight;
    counted += weight > 0;
    heaviest = max(heaviest, weight);
    most_missing = max(most_missing, double(missing));
    bad += odd;
  }
  const double found[] = {block_reduce(total, Sum()), block_reduce(counted, Sum()),
                          block_reduce(heaviest, Max()), block_reduce(most_missing, Max()),
                          block_reduce(bad, Sum())};
  for (int i = 0; i < 5 && threadIdx.x == 0; ++i) out[i] = found[i];
}

// Each column's weighted sums of 1, d and d^2 over its observed entries, with d = x - centre.
template <typename Stored>
__device__ void survey_columns(const Stored* x, const double* weights, double weight_unit,
                               Index n_rows, Index n_dims, const double* centre, double* out) {
  __shared__ Vector<double, 3> by_thread[kThreads];
  const int across = min(n_dims, Index(kThreads)), down = kThreads / across;
  const double weight_scale = 1 / weight_unit;
  for (Index first = 0; first < n_dims; first += across) {
    const Index j = first + threadIdx.x % across;
    Vector<double, 3> sums = {};
    if (j < n_dims && threadIdx.x < across * down) {
#pragma unroll 4
      for (Index row = threadIdx.x / across; row < n_rows; row += down) {
        const double weight = weights ? weights[row] * weight_scale : 1;
        const double d = x[row * n_dims + j] - centre[j];
        if (isnan(d) || !(weight > 0)) continue;
        sums[0] += weight;
        sums[1] += weight * d;
        sums[2] += weight * d * d;
      }
    }
    by_thread[threadIdx.x] = sums;
    __syncthreads();
    for (int i = 0; i < 3 && threadIdx.x < across && j < n_dims; ++i) {
      double total = 0;
      for (int part = 0; part < down; ++part) total += by_thread[part * across + threadIdx.x][i];
      out[i * n_dims + j] = total;
    }
    __syncthreads();
  }
}

template <typename Stored>
__global__ void __launch_bounds__(kThreads)
    survey(const Stored* __restrict__ x, const double* __restrict__ weights, const Member* members,
           const double* __restrict__ centres,  // (members, D) for the columns; null for the rows
           double* __restrict__ findings,       // (members, splits, 3 D or 5)
           Index n_dims, Index splits) {
  const Index position = blockIdx.x / splits;
  const Member& member = members[position];
  const Index share = ceil_div(member.n_rows, splits), first = blockIdx.x % splits * share;
  const Index n_rows = min(share, member.n_rows - first);
  x += (member.first_row + first) * n_dims;
  if (weights) weights += member.first_entry + first;
  if (centres) {
    survey_columns(x, weights, member.weight_unit, n_rows, n_dims, centres + position * n_dims,
                   findings + blockIdx.x * 3 * n_dims);
  } else {
    survey_rows(x, weights, n_rows, n_dims, findings + Index(blockIdx.x) * 5);
  }
}
