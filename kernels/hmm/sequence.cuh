// One sequence of symbols in a batch, which may be ragged.

#pragma once

#include "common/base.cuh"

template <typename Symbol>
struct Sequence {
  const Symbol* symbols;
  Index length;
  int n_symbols;

  // A batch is (members or 1, n_steps) symbols, or one run of them with (members or 1, 2) bounds.
  // A member past the last has no steps.
  __device__ static Sequence of(const Symbol* symbols, const Index* bounds, Index step,
                                Index n_steps, Index n_members, Index n_symbols, Index member) {
    if (member >= n_members) return {symbols, 0, int(n_symbols)};
    if (!bounds) return {symbols + member * step * n_steps, n_steps, int(n_symbols)};
    const Index* own = bounds + 2 * member * step;
    return {symbols + own[0], own[1] - own[0], int(n_symbols)};
  }

  // Any t may be fetched. Fetching is apart from decoding so that it can run ahead.
  __device__ Symbol fetch(Index t) const { return t < length ? symbols[t] : Symbol(0); }

  // The emission table's row. Steps that are missing, past the end or `bad` get the last row.
  __device__ int decode(Symbol symbol, Index t, bool& bad) const {
    bool valid;
    if constexpr (Symbol(0.5) != 0) {
      valid = symbol >= 0 && symbol < n_symbols && symbol == floor(symbol);
      bad |= !valid && !isnan(symbol);
    } else {
      valid = Uint64(Index(symbol)) < Uint64(n_symbols);
      bad |= !valid;
    }
    return valid && t < length ? int(symbol) : n_symbols;
  }
};

// While the probabilities sum to less than 4 before a step, underflow takes less than 4 * tiny from
// each of the S terms of a predicted probability. Above this bound that is lost in rounding.
template <typename Real>
__device__ Real underflow_guard(Index n_states) {
  return Real(n_states) * (4 * Limits<Real>::kTiny / Limits<Real>::kEpsilon);
}
