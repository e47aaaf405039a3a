// Adds up a unit's slopes and curvatures by its coordinates, over each part of a span.
//
// A Score gives one row's weighted derivatives by the locals. A coordinate's are those times a
// predictor. A warp keeps R rows of the matrix in registers. Without `Curves`, it takes the slopes
// alone.
//
// Launch: a warp for each part, unit and R coordinates. Reference: _reference.terms.

#include "latent/choices.cuh"
#include "latent/formulas.cuh"

template <typename Formula, bool Curves>
struct FormulaScore {
  static constexpr int kLocal = Formula::kLocal, kLinear = 1, kPredictors = Formula::kPredictors;
  double count, value, slopes[kLocal], bends[kLocal][kLocal];
  bool counts;

  __device__ FormulaScore(const Row& row, const Layout& layout, const Term& term, int unit,
                          const Design<kPredictors>& design) {
    const Observation<Formula> seen(row, layout, term, unit % int(term.n_columns));
    count = row.work[1 + unit / int(term.n_columns)];
    counts = seen.is_seen && count != 0;
    const double rise = design.rise(row.unit(term, unit)) + seen.offset;
    const Formula& formula = formula_of<Formula>(row, term, unit);
    const auto take = [&](auto product) {
      value = formula.derivatives(product, seen.x, rise, seen.trials, slopes, bends);
    };
    // `chain` costs three times what a product does, and differs from it only where that is NaN.
    take([](double a, double b) { return a * b; });
    double total = 0;
#pragma unroll
    for (int c = 0; c < kLocal; ++c) {
      total += slopes[c];
#pragma unroll
      for (int b = 0; Curves && b <= c; ++b) total += bends[c][b];
    }
    if (counts && isnan(total)) take([](double a, double b) { return chain(a, b); });
  }

  __device__ double slope(int c) const { return count * pick(slopes, c); }
  __device__ double squared_slope(int c) const { return slope(c) * pick(slopes, c); }
  __device__ double bend(int c, int other) const { return count * pick(bends[other], c); }
};

// Of a multinomial logit with C categories. It never curves upwards, and so needs no squared
// slopes.
template <int What, int C, int P>
struct LogitScore {
  static constexpr int kLocal = C - 1, kLinear = C - 1, kPredictors = P;
  double count, value = 0, own[kLocal], shares[C];
  bool counts;

  __device__ LogitScore(const Row& row, const Layout& layout, const Term& term, int unit,
                        const Design<P>& design) {
    const Counts<What> found(row, layout, term, unit);
    const int reference = What == Counted::kMoves ? unit : 0;
    double cells[C];
#pragma unroll
    for (int c = 0; c < C; ++c)
      cells[c] = found.cell(c == kLocal ? reference : c + (c >= reference));
    Logits<P>{design}.probabilities(row.unit(term, unit), shares);
    count = found(cells[kLocal], shares[kLocal]);
#pragma unroll
    for (int c = 0; c < kLocal; ++c) count += own[c] = found(cells[c], shares[c]);
    counts = found.weight != 0 && count != 0;
  }

  __device__ double slope(int c) const { return pick(own, c) - count * pick(shares, c); }
  __device__ double squared_slope(int) const { return 0; }

  __device__ double bend(int c, int other) const {
    return count * pick(shares, c) * ((c == other) - shares[other]);
  }
};

template <typename Score, int R, bool Curves>
__global__ void accumulate(PASS_PARAMETERS, double* __restrict__ partials, Index n_parts) {
  constexpr int P = Score::kPredictors, kLinear = Score::kLinear * (1 + P);
  constexpr int N = Score::kLocal + Score::kLinear * P, kGroups = ceil_div(N, R);
  const auto local = [](int a) { return a < kLinear ? a / (1 + P) : a - Score::kLinear * P; };
  const auto predictor = [](int a) { return a < kLinear ? a % (1 + P) : 0; };

  const Index n_units = term.n_classes * term.n_columns;
  const Index warp = global_thread_index() / kWarpSize, number = warp / (n_units * kGroups);
  if (number >= n_parts) return;
  const int unit = warp / kGroups % n_units, first = warp % kGroups * R;
  const Part part(spans, n_spans, number);
  const Row start = FIRST_ROW_OF(spans[part.span]);

  double sums[R][N + 2] = {}, count = 0, value = 0;
#pragma unroll(R* N <= 16 ? 2 : 1)
  for (Index t = part.start + lane_index(); t < part.stop; t += kWarpSize) {
    const Row row = start.after(t);
    const Design<P> design(row, term);
    const Score score(row, layout, term, unit, design);
    if (!score.counts) continue;
    count += score.count;
    if (Curves) value += score.count * score.value;
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const int c = local(first + r);
      const double factor = pick(design.values, predictor(first + r));
      sums[r][N] += factor * score.slope(c);
      if (!Curves) continue;
      sums[r][N + 1] += square(factor) * score.squared_slope(c);
#pragma unroll
      for (int b = 0; b < N; ++b) {
        sums[r][b] += factor * score.bend(c, local(b)) * design.values[predictor(b)];
      }
    }
  }

  double* own = partials + number * layout.n_sums + term.first_sum + unit * term.unit_sums;
  const auto store = [&](int place, double sum, bool is_wanted) {
    sum = warp_reduce(sum, Sum());
    if (is_wanted && lane_index() == 0) own[place] = sum;
  };
#pragma unroll
  for (int r = 0; r < R; ++r) {
#pragma unroll
    for (int b = 0; b < N + 2; ++b) {
      if (Curves || b == N) store((first + r) * (N + 2) + b, sums[r][b], first + r < N);
    }
  }
  store(N * (N + 2), count, first == 0);
  store(N * (N + 2) + 1, value, first == 0);
}
