// Adds up the weighted products of (1, predictors, residuals) over each part of a span, with the
// count and the derivatives by the log df.
//
// Each lane stages one row's vector in shared memory, and tensor cores then multiply the 32 rows.
//
// Launch: a warp for each part and class. Reference: _reference.elliptical.

#include "common/tensor_cores64.cuh"
#include "latent/ellipses.cuh"

// The lower triangle of the products of N numbers, in tiles of 16 x 8, and the numbers' own sums.
template <int N>
struct Products {
  static constexpr int kTall = ceil_div(N, 16), kWide = ceil_div(N, 8);
  // Four more than the rows, so that the lanes of a fragment read different banks.
  static constexpr int kStride = kWarpSize + 4;
  using Stage = double[N + 1][kStride];  // The last are the weights.

  double tiles[kTall][kWide][4] = {}, firsts[2 * kTall] = {};

  __device__ void add(const Stage& stage) {
#pragma unroll
    for (int first = 0; first < kWarpSize; first += 8) {
      double plain[2 * kTall][2], weighted[2 * kTall][2];
#pragma unroll
      for (int i = 0; i < 2 * kTall; ++i) {
#pragma unroll
        for (int s = 0; s < 2; ++s) {
          const int entry = 8 * i + lane_row(), t = first + 4 * s + lane_column();
          plain[i][s] = 8 * i + 8 <= N || entry < N ? stage[entry][t] : 0;
          firsts[i] += weighted[i][s] = plain[i][s] * stage[N][t];
        }
      }
#pragma unroll
      for (int i = 0; i < kTall; ++i) {
        const double a[4] = {weighted[2 * i][0], weighted[2 * i + 1][0], weighted[2 * i][1],
                             weighted[2 * i + 1][1]};
#pragma unroll
        for (int j = 0; j < kWide; ++j) {
          if (j <= 2 * i + 1) mma(tiles[i][j], a, plain[j]);
        }
      }
    }
  }

  // Into the symmetric matrix (1 + N, 1 + N), or onto its lower triangle if it `Adds`.
  template <bool Adds>
  __device__ void store(double* matrix) const {
    const auto put = [&](int a, int b, double sum) {
      if (a > N || b > a) return;
      matrix[b * (1 + N) + a] = matrix[a * (1 + N) + b] =
          Adds ? matrix[a * (1 + N) + b] + sum : sum;
    };
#pragma unroll
    for (int i = 0; i < 2 * kTall; ++i) {
      const int a = 1 + 8 * i + lane_row();
      const double sum = warp_reduce<4>(firsts[i], Sum());
      if (lane_column() == 0) put(a, 0, sum);
#pragma unroll
      for (int j = 0; j < kWide; ++j) {
        if (j > i) break;
        put(a, 1 + 8 * j + 2 * lane_column(), tiles[i / 2][j][i % 2 * 2]);
        put(a, 2 + 8 * j + 2 * lane_column(), tiles[i / 2][j][i % 2 * 2 + 1]);
      }
    }
  }
};

// For the lanes whose rows are `lacking`, replaces the staged residuals by their conditional means,
// and adds their conditional covariances to the lower triangle at `corner`. The whole warp calls
// it.
template <int D>
__device__ __noinline__ void complete(Row row, const Layout& layout, const double* covariance,
                                      bool lacking, double count, Cells<double> residuals,
                                      double* corner, int stride) {
  Incomplete<D> rest;
  const auto is_unknown = [&](int d) { return lacking && (layout.n_noise || !rest.has(d)); };
  const auto along = [&](int d, const double (&vector)[D]) {
    double total = 0;
    for (int i = 0; i < D; ++i) total += covariance[d * D + i] * vector[i];
    return total;
  };
  if (lacking) {
    for (int d = 0; d < D; ++d) rest.whitened[d] = residuals[d];
    rest.factorise(row, layout, covariance);
    rest.solve(rest.whitened);
  }
#pragma unroll(D <= 4 ? D : 1)
  for (int a = 0; a < D; ++a) {
    if (!__any_sync(kAllLanes, is_unknown(a))) continue;
    double gain[D];
    if (is_unknown(a)) {
      residuals[a] = along(a, rest.whitened);
      for (int d = 0; d < D; ++d) gain[d] = covariance[a * D + d];
      rest.whiten(gain);
      rest.solve(gain);
    }
    for (int b = 0; b <= a; ++b) {
      const bool both = is_unknown(a) && is_unknown(b);
      if (!__any_sync(kAllLanes, both)) continue;
      const double own = both ? count * (covariance[a * D + b] - along(b, gain)) : 0;
      const double sum = warp_reduce(own, Sum());
      if (lane_index() == 0) corner[a * stride + b] += sum;
    }
  }
}

template <int D, int P, bool IsHeavy, bool MayLack, int Warps>
__global__ void __launch_bounds__(Warps* kWarpSize)
    moments(PASS_PARAMETERS, double* __restrict__ partials, Index n_parts) {
  constexpr int N = P + D;
  constexpr Prepared kPlaces(D);
  __shared__ typename Products<N>::Stage stages[Warps];
  const Index warp = global_thread_index() / kWarpSize;
  const Index number = warp / term.n_classes, k = warp % term.n_classes;
  if (number >= n_parts) return;
  const Part part(spans, n_spans, number);
  const Row start = FIRST_ROW_OF(spans[part.span]);
  const double *unit = start.unit(term, k), *own = start.derived(term, k), df = own[kPlaces.df];
  double* matrix = partials + number * layout.n_sums + term.first_sum + k * term.unit_sums;
  auto& stage = stages[warp_index()];
  const Cells<double> staged{&stage[0][lane_index()], Products<N>::kStride};
  if (MayLack) {
    for (int i = lane_index(); i < square(1 + N); i += kWarpSize) matrix[i] = 0;
    __syncwarp();
  }

  Products<N> products;
  double rest[5] = {};  // the count, df's bend, slope and squared slope, and the weights' sum
  for (Index first = part.start; first < part.stop; first += kWarpSize) {
    const Row row = start.after(min(first + lane_index(), part.stop - 1));
    const Design<P> design(row, term);
    double x[D];
    const int n_loaded = load_row(row, x), n_seen = MayLack ? n_loaded : D;
    const double count = first + lane_index() < part.stop && n_seen ? row.work[1 + k] : 0;
    double weight = count;
    if (IsHeavy && count != 0) {
      const double distance = row.work[layout.first_distance + k], scale = 1 / (df + distance);
      const double more = df + n_seen, share = distance * scale, fall = df * log1p(distance / df);
      const double* peak = own + kPlaces.peaks + 3 * n_seen;
      const double slope = peak[1] + (more * share - fall) / 2;
      rest[1] += count * ((fall + more * share * (1 - share)) / 2 - df * share - peak[2]);
      rest[2] += count * slope;
      rest[3] += count * square(slope);
      weight *= more * scale;
    }
    rest[0] += count;
    rest[4] += staged[N] = weight;
#pragma unroll
    for (int p = 0; p < P; ++p) staged[p] = count == 0 ? 0 : design.values[1 + p];
    double residuals[D], *corner = matrix + (1 + P) * (2 + N);
#pragma unroll
    for (int d = 0; d < D; ++d) residuals[d] = residual(x, design, unit, d);
    FewGaps<D> gaps(x);
    if constexpr (MayLack) {
      const bool has_few = count != 0 && gaps.count && gaps.suffices(layout);
      if (has_few) gaps.fill(own + kPlaces.precision, x, residuals);
      // The lanes take turns, so that the order of the additions is fixed.
      for (unsigned left = __ballot_sync(kAllLanes, has_few); left; left &= left - 1) {
        if ((left & -left) == 1u << lane_index()) {
          gaps.each([&](int i) {
            gaps.each([&](int j) {
              if (j <= i)
                corner[gaps.places[i] * (1 + N) + gaps.places[j]] += count * gaps.covariance[i][j];
            });
          });
        }
        __syncwarp();
      }
    }
#pragma unroll
    for (int d = 0; d < D; ++d) staged[P + d] = count == 0 ? 0 : residuals[d];
    if constexpr (MayLack) {
      const bool lacking = count != 0 && !gaps.suffices(layout);
      if (__any_sync(kAllLanes, lacking)) {
        complete<D>(row, layout, unit + (1 + P) * D, lacking, count, staged.from(P), corner, 1 + N);
      }
    }
    __syncwarp();
    products.add(stage);
    __syncwarp();
  }
  products.template store<MayLack>(matrix);
#pragma unroll
  for (int i = 0; i < 5; ++i) {
    const double sum = warp_reduce(rest[i], Sum());
    if (lane_index() == 0) matrix[i < 4 ? square(1 + N) + i : 0] = sum;
  }
}
