// Adds up a unit's slopes and curvatures by its coordinates, over each part of a span.
//
// A Score gives one row's derivatives by the locals. A coordinate's are those times a predictor.
// A warp keeps R rows of the matrix in registers. Without `Curves`, it takes the slopes alone.
//
// Launch: a warp for each part, unit and R coordinates. Reference: _reference.terms.

#include "latent/choices.cuh"
#include "latent/formulas.cuh"

template <typename Formula>
struct FormulaScore {
  static constexpr int kLocal = Formula::kLocal, kLinear = 1, kPredictors = Formula::kPredictors;
  double count, value, slopes[kLocal], bends[kLocal][kLocal];

  // Returns whether the row counts.
  __device__ bool take(const Row& row, const Layout& layout, const Term& term, Index unit,
                       const Design<kPredictors>& design) {
    const Observation<Formula> seen(row, layout, term, unit % term.n_columns);
    count = row.work[1 + unit / term.n_columns];
    if (!seen.is_seen || count == 0) return false;
    const double rise = design.rise(row.unit(term, unit)) + seen.offset;
    value =
        formula_of<Formula>(row, term, unit).derivatives(seen.x, rise, seen.trials, slopes, bends);
    return true;
  }

  __device__ double bend(int c, int other) const { return pick(bends[other], c); }
};

// Of a multinomial logit with C categories.
template <int What, int C, int P>
struct LogitScore {
  static constexpr int kLocal = C - 1, kLinear = C - 1, kPredictors = P;
  double count, value = 0, slopes[kLocal], shares[C];

  __device__ bool take(const Row& row, const Layout& layout, const Term& term, Index unit,
                       const Design<P>&) {
    const Counts<What> counts(row, layout, term, unit);
    if (counts.weight == 0) return false;
    Logits<P>(row, term).probabilities(row.unit(term, unit), shares);
    const int reference = What == Counted::kMoves ? unit : 0;
    count = counts(reference, shares[C - 1]);
#pragma unroll
    for (int c = 0; c < kLocal; ++c) count += slopes[c] = counts(c + (c >= reference), shares[c]);
    if (count < Limits<double>::kTiny) return false;
    const double scale = 1 / count;
#pragma unroll
    for (int c = 0; c < kLocal; ++c) slopes[c] = slopes[c] * scale - shares[c];
    return true;
  }

  __device__ double bend(int c, int other) const {
    return pick(shares, c) * ((c == other) - shares[other]);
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
  const Index unit = warp / kGroups % n_units;
  const int first = warp % kGroups * R;
  const Part part(spans, n_spans, number);
  const Row start = FIRST_ROW_OF(spans[part.span]);

  double sums[R][N + 2] = {}, count = 0, value = 0;
  for (Index t = part.start + lane_index(); t < part.stop; t += kWarpSize) {
    const Row row = start.after(t);
    const Design<P> design(row, term);
    Score score;
    if (!score.take(row, layout, term, unit, design)) continue;
    count += score.count;
    if (Curves) value += score.count * score.value;
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const int c = local(first + r);
      const double factor = pick(design.values, predictor(first + r));
      const double slope = factor * pick(score.slopes, c), weighted = score.count * slope;
      sums[r][N] += weighted;
      if (!Curves) continue;
      sums[r][N + 1] += weighted * slope;
#pragma unroll
      for (int b = 0; b < N; ++b) {
        sums[r][b] += score.count * factor * score.bend(c, local(b)) * design.values[predictor(b)];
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
