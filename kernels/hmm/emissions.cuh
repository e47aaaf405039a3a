// The emissions, behind one interface. Tables: hmm/_cuda/emissions.py. Reference:
// hmm._reference.emissions.
//
//   Stored, Entry   the types of the observations, and of the table and the log densities
//   fetch(row)      the row's first value; apart from `read`, so that it can run ahead
//   read(first, row)             what all states share
//   log_density(code, row, s)    less the reading's shift
//   is_far(best)                 whether differences from that log density have lost digits
//   tally(first, row, s, weight, sums)  adds to the state's sufficient statistics

#pragma once

#include "hmm/gaussians.cuh"

// The table has a row of `Width` for each symbol and one for a gap. The fast sums read it directly,
// as probabilities.
template <typename Symbol, typename Real, int Width>
struct Symbols {
  using Stored = Symbol;
  using Entry = Real;
  static constexpr bool kListed = true, kCheap = true, kWeighed = false;
  const Symbol* symbols;
  const Real* table;
  const double* shifts;
  int n_symbols;
  Index marker;

  __device__ Symbols(const Symbol* symbols, const Real* tables, const double* all_shifts,
                     const Sizes& sizes, Index model)
      : symbols(symbols),
        table(tables + model * (sizes.n_columns + 1) * Width),
        shifts(all_shifts + model * (sizes.n_columns + 1)),
        n_symbols(sizes.n_columns),
        marker(sizes.marker) {}

  __device__ Symbol fetch(Index row) const { return symbols[row]; }

  // V for a gap, and for a bad symbol.
  __device__ static int code_of(Symbol symbol, int n_symbols) {
    if constexpr (Symbol(0.5) != 0) {
      return symbol >= 0 && symbol < n_symbols && symbol == floor(symbol) ? int(symbol) : n_symbols;
    } else {
      return Uint64(Index(symbol)) < Uint64(n_symbols) ? int(symbol) : n_symbols;
    }
  }

  __device__ Reading read(Symbol symbol, Index) const {
    bool missing;
    if constexpr (Symbol(0.5) != 0) {
      missing = isnan(symbol) || double(symbol) == double(marker);
    } else {
      missing = Index(symbol) == marker;
    }
    const int code = code_of(symbol, n_symbols);
    return {code, shifts[code], code == n_symbols && !missing, false};
  }

  __device__ const Real* listed(int code) const { return table + Index(code) * Width; }
  __device__ Real log_density(int code, Index, int state) const { return listed(code)[state]; }
  __device__ static bool is_far(Real) { return false; }

  __device__ void tally(Symbol symbol, Index, int, double weight, const Sums& sums) const {
    const int code = code_of(symbol, n_symbols);
    if (code < n_symbols) sums[code] += weight;
  }
};

// Poisson or multinomial counts. A state's table has, for each channel, the log of its rate or
// probability, and its rate or zero. Their terms cancel, so they are summed in float64.
template <typename Count, int Dims, bool Multinomial>
struct Tallies {
  using Stored = Count;
  using Entry = double;
  static constexpr bool kListed = false, kCheap = false, kWeighed = false;
  const Count* counts;
  const double* table;

  __device__ Tallies(const Count* counts, const double* tables, const double*, const Sizes& sizes,
                     Index model)
      : counts(counts), table(tables + model * sizes.n_states * Dims * 2) {}

  __device__ Count fetch(Index row) const { return counts[row * Dims]; }

  __device__ Reading read(Count first, Index row) const {
    double shift = 0, trials = 0, product = 1;  // Small factorials share one logarithm.
    int n_missing = 0;
    bool bad = false;
#pragma unroll 1
    for (int d = 0; d < Dims; ++d) {
      const double count = d == 0 ? first : counts[row * Dims + d];
      n_missing += isnan(count);
      bad |= count < 0 || isinf(count) || floor(count) < count;
      if (count > kMostMultiplied) shift -= log_factorial(count);
      for (int factor = count <= kMostMultiplied ? int(count) : 0; factor > 1; --factor)
        product *= factor;
      if (product > 1e250) shift -= log(product), product = 1;
      if (count > 0) trials += count;
    }
    shift -= log(product);
    if (Multinomial) shift += log_factorial(trials), bad |= n_missing % Dims != 0;
    return {code_for<Dims>(n_missing), shift, bad, false};
  }

  __device__ double log_density(int, Index row, int state) const {
    double total = 0;
#pragma unroll(Dims <= 8 ? Dims : 1)
    for (int d = 0; d < Dims; ++d) {
      const double count = counts[row * Dims + d];
      const Vector<double, 2> entry = load_vector<2>(table + (Index(state) * Dims + d) * 2);
      total += count > 0 ? count * entry[0] - entry[1] : count == 0 ? -entry[1] : 0;
    }
    return total;
  }

  __device__ static bool is_far(double) { return false; }

  // For each channel the weight of the rows that have it, then for each the weighted count.
  __device__ void tally(Count, Index row, int, double weight, const Sums& sums) const {
#pragma unroll(Dims <= 8 ? Dims : 4)
    for (int d = 0; d < Dims; ++d) {
      const double count = counts[row * Dims + d];
      if (count >= 0) sums[d] += weight, sums[Dims + d] += weight * count;
    }
  }

 private:
  static constexpr int kMostMultiplied = 32;

  __device__ __noinline__ static double log_factorial(double count) { return lgamma(count + 1); }
};

// The user's own log-likelihoods, a row of S for each step.
template <typename Value>
struct Given {
  using Stored = Value;
  using Entry = double;
  static constexpr bool kListed = false, kCheap = false, kWeighed = false;
  const Value* values;
  int n_states;

  __device__ Given(const Value* values, const double*, const double*, const Sizes& sizes, Index)
      : values(values), n_states(sizes.n_states) {}

  __device__ Value fetch(Index row) const { return values[row * n_states]; }

  __device__ Reading read(Value first, Index row) const {
    const bool missing = isnan(double(first));
    bool bad = false;
    for (int s = 0; s < n_states; ++s) {
      const double value = values[row * n_states + s];
      bad |= isnan(value) != missing || value == infinity<double>();
    }
    return {missing ? kMissing : kComplete, 0, bad, false};
  }

  __device__ double log_density(int code, Index row, int state) const {
    return code == kMissing ? 0 : double(values[row * n_states + state]);
  }

  __device__ static bool is_far(double) { return false; }
  __device__ void tally(Value, Index, int, double, const Sums&) const {}
};

// What weigh.cu has worked out: a row has its shift, or NaN if it is bad, and then S log densities.
struct Weighed {
  using Stored = double;
  using Entry = double;
  static constexpr bool kListed = false, kCheap = true, kWeighed = true;
  const double* densities;
  int width;

  __device__ Weighed(const double* densities, const double*, const double*, const Sizes& sizes,
                     Index)
      : densities(densities), width(1 + sizes.n_states) {}

  __device__ double fetch(Index row) const { return densities[row * width]; }
  __device__ Reading read(double shift, Index) const {
    return {kComplete, shift, isnan(shift), false};
  }
  __device__ double log_density(int, Index row, int state) const {
    return densities[row * width + 1 + state];
  }
  __device__ void expect(Index row, int state) const {
    prefetch(densities + row * width + 1 + state);
  }
  __device__ static bool is_far(double) { return false; }
};
