"""The primitives of `hmm` in NumPy."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpustats._core.arrays import FLOAT64
from gpustats._core.pieces import Piece, spans
from gpustats.hmm._tables import LogTables, ScaledTables, log_tables, scaled_tables

# A step of a Python loop costs about as much as this many terms of a matrix product in logs.
_TERMS_PER_LOOP_STEP = 1024


def tables(n_states: int, dtype: np.dtype) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """How to build the tables of the fast pass and of the careful one."""
    return (scaled_tables, FLOAT64, n_states), (log_tables,)


def scratch_bytes(n_states: int) -> int:
    return 24 * n_states**2 + 64


class _Sequences(NamedTuple):
    symbols: np.ndarray  # flat
    n_symbols: int
    members: np.ndarray  # (B,), longest first
    starts: np.ndarray
    lengths: np.ndarray

    def read(self, positions: Any) -> np.ndarray:
        """The rows of the emission table. Bad symbols, which the caller checks for, are missing."""
        found = self.symbols[positions]
        valid = (found >= 0) & (found < self.n_symbols)
        return np.where(valid, found, np.int64(self.n_symbols)).astype(np.intp)

    def steps(self) -> Iterator[tuple[slice, np.ndarray]]:
        """For each step, the sequences that reach it and their symbols."""
        times = np.arange(self.lengths.max(initial=0))
        for t, alive in enumerate(np.searchsorted(-self.lengths, -times)):
            yield slice(alive), self.read(self.starts[:alive] + t)

    def subset(self, chosen: np.ndarray) -> "_Sequences":
        return _Sequences(self.symbols, self.n_symbols, *(array[chosen] for array in self[2:]))

    def models(self, tables: Any) -> np.ndarray:
        return self.members * (len(tables.initial) > 1)


def log_likelihood(
    piece: Piece,
    fast: ScaledTables,
    careful: LogTables,
    symbols: np.ndarray,
    bounds: np.ndarray | None = None,
) -> np.ndarray:
    members = np.arange(piece.count)
    if bounds is None:
        starts = members * (len(symbols) > 1) * symbols.shape[1]
        stops = starts + symbols.shape[1]
    else:
        starts, stops = np.broadcast_to(bounds, (piece.count, 2)).T
    n_symbols, n_states = fast.emission.shape[1] - 1, fast.emission.shape[2]
    sequences = _Sequences(symbols.reshape(-1), n_symbols, members, starts, stops - starts)
    sequences = sequences.subset(np.argsort(starts - stops, kind="stable"))

    result = np.empty(piece.count)
    longest = sequences.lengths.max(initial=0)
    if longest > 16 * piece.count and piece.count * n_states**3 <= _TERMS_PER_LOOP_STEP:
        result[sequences.members] = _forward_by_products(sequences, careful)
    else:
        result[sequences.members], underflowed = _forward_scaled(sequences, fast)
        again = sequences.subset(underflowed)
        result[again.members] = _forward_in_logs(again, careful)
    return result


def _forward_scaled(sequences: _Sequences, tables: ScaledTables) -> tuple[np.ndarray, np.ndarray]:
    """The log-likelihoods, and which of them underflow may have spoilt."""
    models = sequences.models(tables)
    predicted = tables.initial[models]
    shared = len(tables.transition) == 1
    transitions = tables.transition[0] if shared else tables.transition[models]
    total, smallest = np.zeros(len(models)), np.ones(len(models))
    for alive, symbols in sequences.steps():
        joint = predicted[alive] * tables.emission[models[alive], symbols]
        predicted = joint @ transitions if shared else (joint[:, None] @ transitions[alive])[:, 0]
        smallest[alive] = np.fmin(smallest[alive], predicted.min(axis=1))
        scale = predicted.sum(axis=1)
        total[alive] += np.log(scale) + tables.shifts[models[alive], symbols]
        predicted /= scale[:, None]
    # Underflow loses at most `tiny` from each of S terms, which is harmless above this.
    limits = np.finfo(FLOAT64)
    return total, smallest < tables.initial.shape[1] * limits.tiny / limits.eps


def _forward_in_logs(sequences: _Sequences, tables: LogTables) -> np.ndarray:
    models = sequences.models(tables)
    predicted, transitions = tables.initial[models], tables.transition[models]
    for alive, symbols in sequences.steps():
        joint = predicted[alive] + tables.emission[models[alive], symbols]
        predicted[alive] = np.logaddexp.reduce(joint[..., None] + transitions[alive], axis=1)
    return np.logaddexp.reduce(predicted, axis=1)


def _forward_by_products(sequences: _Sequences, tables: LogTables) -> list[float]:
    """For a few long sequences: multiply the steps' matrices in pairs, in logs."""
    n_states, results = tables.initial.shape[1], []
    for model, start, length in zip(sequences.models(tables), *sequences[3:], strict=True):
        initial, transition, emission = (table[model] for table in tables)
        predicted = initial[None, :, None]
        for span in spans(length, 2**19 // n_states**3):
            emitted = emission.T[:, sequences.read(slice(start + span.start, start + span.stop))]
            steps = emitted[:, None] + transition[..., None]
            while steps.shape[-1]:
                if steps.shape[-1] % 2:
                    predicted, steps = _log_product(predicted, steps[..., :1]), steps[..., 1:]
                steps = _log_product(steps[..., ::2], steps[..., 1::2])
        results.append(np.logaddexp.reduce(predicted.ravel()))
    return results


def _log_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Matrix products in logs, with the matrices stacked on the last axis."""
    return np.logaddexp.reduce(a[:, :, None] + b, axis=1)
