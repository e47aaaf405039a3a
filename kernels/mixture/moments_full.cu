// Moments for full covariances of any size, without tensor cores. See window.cuh.
//
// Launch: kTileThreads threads. A block takes every `groups`-th component.

#include "common/workspace.cuh"
#include "gaussian/patches.cuh"
#include "gaussian/tile.cuh"
#include "mixture/window.cuh"

template <typename Stored, typename Real, bool OnChip>
__global__ void __launch_bounds__(kTileThreads)
    moments_full(const Stored* __restrict__ x, const Member* members, double* parameters,
                 Real* tables, WindowPlan plan, double* partials,
                 const Real* __restrict__ panels,  // from tabulate_full
                 unsigned char* buffer, Index block_bytes) {
  const Window<Real> window(members, parameters, tables, plan);
  if (!window.needs_moments(kTileRows)) return;
  const Index n_components = plan.layout.n_components, n_dims = plan.layout.n_dims;
  panels += window.position * n_components * table_size(n_dims);

  const RowTile<Real> tile = {block_workspace<Real, OnChip>(buffer, block_bytes), int(n_dims)};
  Real* shares = tile.columns + n_dims * kTileRows;
  Real* points = shares + kTileRows;
  store_vector(points + tile.own_row(0), Pair<Real>{1, 1});
  const auto keep = [&](int i, Pair<Real> y) {
    store_vector(points + (i + 1) * kTileRows + tile.own_row(0), y);
  };

  for (int first = window.split * kTileRows; first < window.n_rows;
       first += window.splits * kTileRows) {
    tile.load(x + window.first_row * n_dims, first, window.n_rows);
#pragma unroll 1
    for (Index k = window.group; k < n_components; k += plan.groups) {
      const int row = first + tile.own_row(0);
      const Pair<Real> own = {window.share(k, row), window.share(k, row + 1)};
      if (!__syncthreads_or(own[0] > 0 || own[1] > 0)) continue;
      store_vector(shares + tile.own_row(0), own);
      tile.whiten(panels + k * table_size(n_dims), keep);
      __syncthreads();
      add_moments<kTileRows>(points, shares, tile.n_dims, window.moments(partials, k));
    }
  }
}
