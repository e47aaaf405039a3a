// Whitening a tile of rows, at any number of dimensions. Each thread has two rows of the tile.

#pragma once

#include "common/warp.cuh"
#include "gaussian/whitening.cuh"

constexpr int kTileThreads = 128;
constexpr int kRowsPerThread = 2;
constexpr int kTileRows = kTileThreads * kRowsPerThread;
// Entries of y computed together, so that a load of x serves eight products.
constexpr int kPanel = 8;

template <typename Real>
using Pair = Vector<Real, kRowsPerThread>;

// A Gaussian's table has D + 2 rows of this width, padded with zeros: the mean's high part, the
// bias, and then the columns of the whitener.
__device__ inline int table_width(int n_dims) { return ceil_div(n_dims, kPanel) * kPanel; }
__device__ inline Index table_size(int n_dims) { return Index(n_dims + 2) * table_width(n_dims); }

template <typename Real>
struct RowTile {
  Real* columns;  // (D, kTileRows). A thread reads only what it wrote itself.
  int n_dims;

  __device__ static int own_row(int u) { return threadIdx.x * kRowsPerThread + u; }

  // Rows past the last one repeat it.
  template <typename Stored>
  __device__ void load(const Stored* x, Index first_row, Index n_rows) const {
    const Stored* rows[kRowsPerThread];
#pragma unroll
    for (int u = 0; u < kRowsPerThread; ++u) {
      rows[u] = x + min(first_row + own_row(u), n_rows - 1) * n_dims;
    }
#pragma unroll 4
    for (int j = 0; j < n_dims; ++j) {
      store_vector(columns + j * kTileRows + own_row(0), Pair<Real>{rows[0][j], rows[1][j]});
    }
  }

  // The squared lengths of this thread's whitened rows. `visit(i, y_i)` sees each entry.
  template <typename Visit>
  __device__ Pair<Real> whiten(const Real* __restrict__ table, Visit visit) const {
    const int width = table_width(n_dims);
    Pair<Real> distance = {};
#pragma unroll 1
    for (int first = 0; first < n_dims; first += kPanel) {
      const Vector<Real, kPanel> bias = load_vector<kPanel>(table + width + first);
      Pair<Real> y[kPanel];
#pragma unroll
      for (int i = 0; i < kPanel; ++i) y[i] = {bias[i], bias[i]};
      const Real* weights = table + 2 * width + first;
      const int n_columns = min(first + kPanel, n_dims);
#pragma unroll 4
      for (int j = 0; j < n_columns; ++j, weights += width) {
        const Pair<Real> x = load_vector<kRowsPerThread>(columns + j * kTileRows + own_row(0));
        const Vector<Real, kPanel> column = load_vector<kPanel>(weights);
#pragma unroll
        for (int u = 0; u < kRowsPerThread; ++u) {
          const Real difference = x[u] - table[j];
#pragma unroll
          for (int i = 0; i < kPanel; ++i) y[i][u] += column[i] * difference;
        }
      }
#pragma unroll
      for (int i = 0; i < kPanel; ++i) {
        if (first + i < n_dims) visit(first + i, y[i]);
#pragma unroll
        for (int u = 0; u < kRowsPerThread; ++u) distance[u] += square(y[i][u]);
      }
    }
    return distance;
  }

  __device__ Pair<Real> distances(const Real* table) const {
    return whiten(table, [](int, Pair<Real>) {});
  }
};
