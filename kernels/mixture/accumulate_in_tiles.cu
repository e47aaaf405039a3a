// The E-step of a mixture of any size in one pass: the log-likelihood and each component's moments.
//
// A tile of rows is whitened twice, first for the rows' densities and then for the moments, so
// that nothing of size rows x K is ever stored.
//
// Launch: `blocks_per_member` blocks a member. Reference: mixture._reference.accumulate.

#include "common/block.cuh"
#include "common/logsumexp.cuh"
#include "common/workspace.cuh"
#include "gaussian/tile.cuh"

// A warp sums a square patch of the moments' triangle at a time.
constexpr int kPatch = 4;

// Adds the patch whose corner is (top, left) to `moments`. The whole warp calls this.
template <typename Real>
__device__ void add_patch(const Real* points,   // (D + 1, kTileRows): ones, then y
                          const Real* weights,  // (kTileRows,)
                          int n_dims, int top, int left, double* moments) {
  constexpr int kRun = 16 / sizeof(Real);
  const int i = top + lane_index() / kPatch, j = left + lane_index() % kPatch;
  const bool writes = lane_index() < kPatch * kPatch && j <= i && i <= n_dims;
  double* target = moments + triangle_index(Index(i), Index(j));
  const double before = writes ? *target : 0;

  Real sums[kPatch * kPatch] = {};
#pragma unroll
  for (int first = 0; first < kTileRows; first += kRun * kWarpSize) {
    const int row = first + kRun * lane_index();
    const Vector<Real, kRun> weight = load_vector<kRun>(weights + row);
    Vector<Real, kRun> down[kPatch], across[kPatch];
#pragma unroll
    for (int a = 0; a < kPatch; ++a) {
      down[a] = load_vector<kRun>(points + min(top + a, n_dims) * kTileRows + row);
      across[a] = load_vector<kRun>(points + min(left + a, n_dims) * kTileRows + row);
    }
#pragma unroll
    for (int r = 0; r < kRun; ++r) {
#pragma unroll
      for (int a = 0; a < kPatch; ++a) {
        const Real weighted = weight[r] * down[a][r];
#pragma unroll
        for (int b = 0; b < kPatch; ++b) sums[a * kPatch + b] += weighted * across[b][r];
      }
    }
  }
  const Real total = warp_transposed_sum(sums);
  if (writes) *target = before + total;
}

// The whole block calls this, between barriers.
template <typename Real>
__device__ void add_moments(const Real* points, const Real* weights, int n_dims, double* moments) {
  int top = 0, left = warp_index() * kPatch;
#pragma unroll 1
  for (;; left += warp_count() * kPatch) {
    while (left > top) {
      top += kPatch;
      left -= top;
    }
    if (top > n_dims) return;
    add_patch(points, weights, n_dims, top, left, moments);
  }
}

template <typename Real, bool OnChip>
__global__ void __launch_bounds__(kTileThreads)
    accumulate_in_tiles(const Real* __restrict__ x, Index x_step,  // (members or 1, N, D)
                        const Real* __restrict__ tables,           // (members, K, table)
                        const double* __restrict__ offsets,        // (members, K)
                        const unsigned char* __restrict__ active,  // (members,) or null
                        double* partials,                          // (members, blocks, K, 1 + M)
                        Index n_rows, Index n_dims, Index n_components, Index blocks_per_member,
                        unsigned char* buffer, Index block_bytes) {
  const Index member = blockIdx.x / blocks_per_member, width = 1 + moment_count(n_dims);
  x += member * x_step * n_rows * n_dims;
  tables += member * n_components * table_size(n_dims);
  offsets += member * n_components;
  partials += blockIdx.x * n_components * width;
  for (Index i = threadIdx.x; i < n_components * width; i += kTileThreads) partials[i] = 0;
  if (active && !active[member]) return;

  const RowTile<Real> tile = {block_workspace<Real, OnChip>(buffer, block_bytes), int(n_dims)};
  Real* weights = tile.columns + n_dims * kTileRows;
  Real* points = weights + kTileRows;
  store_vector(points + tile.own_row(0), Pair<Real>{1, 1});
  const auto keep = [&](int i, Pair<Real> y) {
    store_vector(points + (i + 1) * kTileRows + tile.own_row(0), y);
  };

  double log_likelihood = 0;
  const Index start = blockIdx.x % blocks_per_member * kTileRows;
  for (Index first = start; first < n_rows; first += blocks_per_member * kTileRows) {
    tile.load(x, first, n_rows);
    LogSumExp<Real> density[kRowsPerThread];
#pragma unroll 1
    for (Index k = 0; k < n_components; ++k) {
      const Pair<Real> distance = tile.distances(tables + k * table_size(n_dims));
#pragma unroll
      for (int u = 0; u < kRowsPerThread; ++u) density[u].add(log_joint(offsets[k], distance[u]));
    }
#pragma unroll
    for (int u = 0; u < kRowsPerThread; ++u) {
      if (first + tile.own_row(u) < n_rows) log_likelihood += density[u].value();
    }

#pragma unroll 1
    for (Index k = 0; k < n_components; ++k) {
      const Pair<Real> distance = tile.whiten(tables + k * table_size(n_dims), keep);
#pragma unroll
      for (int u = 0; u < kRowsPerThread; ++u) {
        const Real share = density[u].share(log_joint(offsets[k], distance[u]));
        weights[tile.own_row(u)] = first + tile.own_row(u) < n_rows ? share : 0;
      }
      __syncthreads();
      add_moments(points, weights, tile.n_dims, partials + k * width + 1);
      __syncthreads();
    }
  }
  log_likelihood = block_reduce(log_likelihood, Sum());
  if (threadIdx.x == 0) partials[0] = log_likelihood;
}
