// Emissions from a mixture of `Mix` Gaussians in each state; see emissions.cuh.
//
// A component's table is a Vector<Real, 4> that starts with its log weight; one for each channel,
// with the mean's high and low parts, the whitener's diagonal entry and that entry's share of the
// log normaliser; and unless it is diagonal, the whitener. In float32, what the normalisers have in
// common is in the shifts. `Gaps` is whether correlated rows may lack some of their channels.

#pragma once

#include "common/linalg.cuh"
#include "common/logsumexp.cuh"
#include "hmm/reading.cuh"

#include "gpustats.hmm.emissions.gaussian:MOST_GAPS"

// The missing channels of a row, given the others. With P the precision matrix and d the difference
// from the mean, zero where missing, their covariance is inverse(P_mm) and their mean
// -inverse(P_mm) (P d)_m.
template <int Dims, int Unroll>
struct Completion {
  static constexpr int kMost = Dims < kMostGaps ? Dims : kMostGaps;
  int n_gaps = 0, columns[kMost];
  double filled[kMost], factor[triangle_index(kMost, 0)];  // of P_mm, with its diagonal inverted

  template <typename Difference>
  __device__ Completion(const double* whitener, Difference difference) {
#pragma unroll(Unroll)
    for (int d = 0; d < Dims; ++d) {
      if (isnan(difference(d)) && n_gaps < kMost) filled[n_gaps] = 0, columns[n_gaps++] = d;
    }
    for (int at = 0; at < triangle_index(n_gaps, 0); ++at) factor[at] = 0;
#pragma unroll(Unroll)
    for (int i = 0; i < Dims; ++i) {
      const double* row = whitener + i * Dims;
      double y = 0;
#pragma unroll(Unroll)
      for (int j = 0; j <= i; ++j) y += row[j] * (isnan(difference(j)) ? 0 : difference(j));
#pragma unroll 1
      for (int a = 0; a < n_gaps && columns[a] <= i; ++a) {
        filled[a] -= row[columns[a]] * y;
#pragma unroll 1
        for (int b = 0; b <= a; ++b) at(a, b) += row[columns[a]] * row[columns[b]];
      }
    }
    for (int a = 0; a < n_gaps; ++a) {
      for (int b = 0; b <= a; ++b) {
        for (int c = 0; c < b; ++c) at(a, b) -= at(a, c) * at(b, c);
        at(a, b) = a == b ? rsqrt(at(a, a)) : at(a, b) * at(b, b);
      }
    }
    solve(filled);
  }

  __device__ double& at(int a, int b) { return factor[triangle_index(a, b)]; }

  // x = inverse(P_mm) x
  __device__ void solve(double* x) {
    for (int a = 0; a < n_gaps; ++a) {
      for (int b = 0; b < a; ++b) x[a] -= at(a, b) * x[b];
      x[a] *= at(a, a);
    }
    for (int a = n_gaps - 1; a >= 0; --a) {
      for (int b = a + 1; b < n_gaps; ++b) x[a] -= at(b, a) * x[b];
      x[a] *= at(a, a);
    }
  }

  __device__ double complete(int column, double difference) const {
#pragma unroll 1
    for (int a = 0; isnan(difference) && a < n_gaps; ++a) {
      if (columns[a] == column) return filled[a];
    }
    return difference;
  }
};

template <typename Value, typename Real, int Dims, int Mix, bool Diagonal, bool Gaps>
struct Gaussians {
  using Stored = Value;
  using Entry = Real;
  static constexpr bool kListed = false, kCheap = Diagonal && Dims * Mix <= 4, kWeighed = false;
  static constexpr int kSize = 4 + 4 * Dims + (Diagonal ? 0 : ceil_div(Dims * Dims, 4) * 4);
  static constexpr int kMoments = Diagonal ? 1 + 2 * Dims : triangle_index(Dims + 1, 0);
  static constexpr int kUnroll = Dims <= (Diagonal ? 8 : 16) ? Dims : 1;
  const Value* x;
  const Real* table;
  const double* shifts;

  __device__ Gaussians(const Value* x, const Real* tables, const double* all_shifts,
                       const Sizes& sizes, Index model)
      : x(x),
        table(tables + model * sizes.n_states * Mix * kSize),
        shifts(all_shifts + model * Dims) {}

  __device__ Value fetch(Index row) const { return x[row * Dims]; }

  __device__ Reading read(Value first, Index row) const {
    double shift = 0;
    int n_missing = 0;
    bool bad = false;
    for_channels(row, [&](int d, Value value) {
      const double own = sizeof(Real) == 4 ? shifts[d] : 0;
      n_missing += isnan(value);
      bad |= isinf(d == 0 ? first : value);
      shift += isnan(value) ? 0 : own;
    });
    const int code = code_for<Dims>(n_missing);
    const bool hard = !Diagonal && code == kGapped;
    return {code, shift, bad || (hard && n_missing > kMostGaps), hard};
  }

  __device__ Real log_density(int code, Index row, int state) const {
    if constexpr (Mix == 1) {
      return log_joint(code, row, state);
    } else {
      LogSumExp<Real> density;
#pragma unroll 1
      for (int m = 0; m < Mix; ++m) density.add(log_joint(code, row, state * Mix + m));
      return code == kMissing ? 0 : density.value();
    }
  }

  __device__ static bool is_far(Real best) {
    return sizeof(Real) == 4 && !(fabs(best) < 128 + Dims);
  }

  // For each component, the moments of _gaussian.moments, of the difference from its mean.
  __device__ void tally(Value first, Index row, int state, double weight, const Sums& sums) const {
    const int code = read(first, row).code;
    if (code == kMissing || weight == 0) return;
    const double total = Mix == 1 ? 0 : log_density(code, row, state);
#pragma unroll 1
    for (int m = 0; m < Mix; ++m) {
      const int k = state * Mix + m;
      const double share = Mix == 1 ? weight : weight * exp(log_joint(code, row, k) - total);
      const Sums own = {&sums[m * kMoments], sums.stride};
      own[0] += share;
      if constexpr (Diagonal) {
#pragma unroll(kUnroll)
        for (int d = 0; d < Dims; ++d) {
          const double away = difference(row, k, d);
          if (!isnan(away)) own[1 + d] += share * away;
          own[1 + Dims + d] += share * square(isnan(away) ? 1 / channel(k, d)[2] : away);
        }
      } else if (code == kComplete) {
        add_products(own, share, [&](int d) { return difference(row, k, d); });
      } else {
        tally_gapped(row, k, share, own);
      }
    }
  }

 private:
  // visit(d, value), by loads as wide as the rows' alignment allows.
  template <typename Visit>
  __device__ void for_channels(Index row, Visit visit) const {
    constexpr int kRun = Dims % 2 ? 1 : Dims % 4 ? 2 : 4;
#pragma unroll(kUnroll)
    for (int first = 0; first < Dims; first += kRun) {
      const Vector<Value, kRun> run = load_vector<kRun>(x + row * Dims + first);
#pragma unroll
      for (int e = 0; e < kRun; ++e) visit(first + e, run[e]);
    }
  }

  __device__ const Real* component(int k) const { return table + Index(k) * kSize; }
  __device__ const Real* whitener(int k) const { return component(k) + 4 + 4 * Dims; }
  __device__ Vector<Real, 4> channel(int k, int d) const {
    return load_vector<4>(component(k) + 4 + 4 * d);
  }

  __device__ static Real subtract(Value value, const Vector<Real, 4>& entry) {
    const Real high = Real(value - entry[0]);
    return sizeof(Real) == 4 ? high - entry[1] : high;
  }

  __device__ Real difference(Index row, int k, int d) const {
    return subtract(x[row * Dims + d], channel(k, d));
  }

  __device__ Real log_joint(int code, Index row, int k) const {
    Real total = Mix == 1 ? 0 : *component(k);
    if constexpr (Diagonal) {
      for_channels(row, [&](int d, Value value) {
        const Vector<Real, 4> entry = channel(k, d);
        const Real term = entry[3] - Real(0.5) * square(subtract(value, entry) * entry[2]);
        if (!isnan(value)) total += term;
      });
      return total;
    } else {
      if constexpr (Gaps) {
        if (code == kGapped) return total + log_density_gapped(row, k);
      }
      if (code != kComplete) return total;
      return total + log_correlated(k, [&](int d) { return difference(row, k, d); });
    }
  }

  // The same function of a channel. If the loops are unrolled, its values stay in registers.
  template <typename Difference>
  __device__ static auto held(Difference difference) {
    if constexpr (kUnroll == Dims) {
      Vector<decltype(difference(0)), Dims> values;
#pragma unroll
      for (int d = 0; d < Dims; ++d) values[d] = difference(d);
      return [values](int d) { return values[d]; };
    } else {
      return difference;
    }
  }

  template <typename Difference>
  __device__ Real log_correlated(int k, Difference difference) const {
    const auto away = held(difference);
    Real total = 0;
#pragma unroll(kUnroll)
    for (int i = 0; i < Dims; ++i) {
      Real y = 0;
#pragma unroll(kUnroll)
      for (int j = 0; j <= i; ++j) y += whitener(k)[i * Dims + j] * away(j);
      total += channel(k, i)[3] - Real(0.5) * y * y;
    }
    return total;
  }

  // The joint density at the conditional mean, over the conditional density there.
  __device__ __noinline__ double log_density_gapped(Index row, int k) const {
    const auto away = held([&](int d) { return difference(row, k, d); });
    Completion<Dims, kUnroll> gaps(whitener(k), away);
    double total = log_correlated(k, [&](int d) { return gaps.complete(d, away(d)); });
    for (int a = 0; a < gaps.n_gaps; ++a) total += log(gaps.at(a, a)) + kLog2Pi / 2;
    return total;
  }

  template <typename Difference>
  __device__ static void add_products(const Sums& own, double share, Difference difference) {
    const auto away = held(difference);
#pragma unroll(kUnroll)
    for (int i = 0; i < Dims; ++i) {
      const double weighted = share * away(i);
      own[triangle_index(i + 1, 0)] += weighted;
#pragma unroll(kUnroll)
      for (int j = 0; j <= i; ++j) own[triangle_index(i + 1, j + 1)] += weighted * away(j);
    }
  }

  __device__ __noinline__ void tally_gapped(Index row, int k, double share, Sums own) const {
    const auto away = held([&](int d) { return difference(row, k, d); });
    Completion<Dims, kUnroll> gaps(whitener(k), away);
    add_products(own, share, [&](int d) { return gaps.complete(d, away(d)); });
    for (int a = 0; a < gaps.n_gaps; ++a) {
      double covariance[gaps.kMost];
      for (int b = 0; b < gaps.n_gaps; ++b) covariance[b] = a == b;
      gaps.solve(covariance);
      for (int b = 0; b <= a; ++b) {
        own[triangle_index(gaps.columns[a] + 1, gaps.columns[b] + 1)] += share * covariance[b];
      }
    }
  }
};
