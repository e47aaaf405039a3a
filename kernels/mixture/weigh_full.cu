// Log joint densities under full covariances of any size, without tensor cores. See window.cuh.
//
// Launch: kTileThreads threads. A block takes every `groups`-th component.

#include "common/workspace.cuh"
#include "gaussian/tile.cuh"
#include "mixture/window.cuh"

template <typename Stored, typename Real, bool OnChip>
__global__ void __launch_bounds__(kTileThreads)
    weigh_full(const Stored* __restrict__ x, const Member* members, double* parameters,
               Real* tables, WindowPlan plan,
               const Real* __restrict__ panels,  // from tabulate_full
               unsigned char* buffer, Index block_bytes) {
  const Window<Real> window(members, parameters, tables, plan);
  const Index n_components = plan.layout.n_components, n_dims = plan.layout.n_dims;
  const RowTile<Real> tile = {block_workspace<Real, OnChip>(buffer, block_bytes), int(n_dims)};
  panels += window.position * n_components * table_size(n_dims);

  for (int first = window.split * kTileRows; first < window.n_rows;
       first += window.splits * kTileRows) {
    tile.load(x + window.first_row * n_dims, first, window.n_rows);
#pragma unroll 1
    for (Index k = window.group; k < n_components; k += plan.groups) {
      const double offset = window.mixture.offset(k);
      const Pair<Real> distance = tile.distances(panels + k * table_size(n_dims));
      store_vector(window.log_joints(k) + first + tile.own_row(0),
                   Pair<Real>{log_joint(offset, distance[0]), log_joint(offset, distance[1])});
    }
  }
}
