// out[i, j] = sum over first <= k < last of a[i, k] b[j, k], or out[i, j] less that sum, for
// i < n_rows and first_column <= j < last_column.
//
// Launch: a block for each tile of 128 x 128 entries.
// Reference: gp._reference.algebra.products.

#include "common/workspace.cuh"
#include "gp/tile_product.cuh"

constexpr int kTile = 128;
// Blocks that run together cover this many rows of tiles, so that they share both operands in L2.
constexpr int kBand = 8;

struct Extent {
#include "gpustats.gp._records:EXTENT"
};

template <typename Real>
__global__ void __launch_bounds__(256, 1) products(const Real* a,  // (tasks, a_rows, size)
                                                   const Real* b,  // (tasks, b_rows, size)
                                                   Real* out,      // (tasks, a_rows, b_rows)
                                                   Extent extent, Index blocks_per_task) {
  const Index position = blockIdx.x / unsigned(blocks_per_task);
  const int tile = blockIdx.x % unsigned(blocks_per_task);
  const int down = ceil_div(int(extent.n_rows), kTile), across = int(blocks_per_task) / down;
  const int band = tile / (kBand * across) * kBand, within = tile % (kBand * across);
  const int height = min(kBand, down - band);
  const int top = (band + within % height) * kTile;
  const int left = extent.first_column + within / height * kTile;
  if (extent.symmetric && left - extent.first_column > top) return;

  TileProduct<Real, kTile, kTile, 64> product = {int(extent.n_rows - top),
                                                 int(extent.last_column - left)};
  out += (position * extent.a_rows + top) * extent.b_rows + left;
  if (extent.subtracts) product.start_from_minus(out, extent.b_rows);
  product.add(a + (position * extent.a_rows + top) * extent.size,
              b + (position * extent.b_rows + left) * extent.size, extent.size,
              max(int(extent.first), extent.triangular ? top : 0), extent.last,
              dynamic_shared<Real>());
  product.for_each_pair([&](int row, int column, const double* pair) {
    const Real first = pair[0], second = pair[1];
    store_vector<2>(out + row * extent.b_rows + column,
                    {extent.subtracts ? -first : first, extent.subtracts ? -second : second});
  });
}
