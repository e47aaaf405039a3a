// Each row's log density under a mixture and, if asked, its label or its responsibilities.
//
// Launch: `blocks_per_member` blocks a member. Reference: mixture._reference.score.

#include "common/logsumexp.cuh"
#include "common/workspace.cuh"
#include "gaussian/tile.cuh"

// Once the best log joint density is this far below its peak, float32 no longer resolves the
// differences between components, and the row is redone in float64.
constexpr float kFarOut = 256;

template <typename Real>
struct RowScore {
  LogSumExp<Real> density;
  Index label = -1;

  __device__ void add(Index k, Real term) {
    if (term > density.largest) label = k;
    density.add(term);
  }
};

template <typename Real, bool OnChip>
__global__ void __launch_bounds__(kTileThreads)
    score(const Real* __restrict__ x, Index x_step,              // (members or 1, N, D)
          const Real* __restrict__ tables,                       // (models, K, table)
          const double* __restrict__ means,                      // (models, K, D)
          const double* __restrict__ whiteners,                  // (models, K, D, D)
          const double* __restrict__ offsets, Index model_step,  // (models, K)
          Real* __restrict__ log_density,                        // (members, N)
          Index* __restrict__ labels,                            // (members, N) or null
          Real* __restrict__ responsibilities,                   // (members, N, K) or null
          Index n_rows, Index n_dims, Index n_components, Index blocks_per_member,
          unsigned char* buffer, Index block_bytes, int* flag) {
  const Index member = blockIdx.x / blocks_per_member, model = member * model_step * n_components;
  x += member * x_step * n_rows * n_dims;
  const RowTile<Real> tile = {block_workspace<Real, OnChip>(buffer, block_bytes), int(n_dims)};

  // `term(k)` gives the row's log joint density again.
  const auto finish = [&](Index at, const auto& scored, auto term) {
    const Real value = Real(scored.density.value());
    log_density[at] = value;
    if (!isfinite(value)) raise_flag(flag);
    if (labels) labels[at] = isnan(value) ? -1 : scored.label;
    if (!responsibilities) return;
    for (Index k = 0; k < n_components; ++k) {
      responsibilities[at * n_components + k] = Real(scored.density.share(term(k)));
    }
  };
  const auto redo_in_float64 = [&](Index at, Index row) {
    const auto term = [&](Index k) {
      const Index own = model + k;
      return log_joint(offsets[own], exact_distance(x + row * n_dims, means + own * n_dims,
                                                    whiteners + own * n_dims * n_dims, n_dims));
    };
    RowScore<double> scored;
    for (Index k = 0; k < n_components; ++k) scored.add(k, term(k));
    finish(at, scored, term);
  };

  const Index start = blockIdx.x % blocks_per_member * kTileRows;
  for (Index first = start; first < n_rows; first += blocks_per_member * kTileRows) {
    tile.load(x, first, n_rows);
    const Index row = first + tile.own_row(0), at = member * n_rows + row;
    RowScore<Real> scored[kRowsPerThread];
#pragma unroll 1
    for (Index k = 0; k < n_components; ++k) {
      const Pair<Real> distance = tile.distances(tables + (model + k) * table_size(n_dims));
#pragma unroll
      for (int u = 0; u < kRowsPerThread; ++u) {
        const Real term = log_joint(offsets[model + k], distance[u]);
        scored[u].add(k, term);
        if (responsibilities && row + u < n_rows)
          responsibilities[(at + u) * n_components + k] = term;
      }
    }
#pragma unroll
    for (int u = 0; u < kRowsPerThread; ++u) {
      if (row + u >= n_rows) break;
      const Real peak = Real(offsets[model + max(scored[u].label, Index(0))]);
      const bool near = peak - scored[u].density.largest < kFarOut + n_dims;
      if (sizeof(Real) == sizeof(double) || (near && scored[u].density.total >= 1)) {
        finish(at + u, scored[u],
               [&](Index k) { return responsibilities[(at + u) * n_components + k]; });
      } else {
        redo_in_float64(at + u, row + u);
      }
    }
  }
}
