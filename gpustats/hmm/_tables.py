"""The forms of a model that the forward passes read.

Emission tables have a row per symbol, and then one for a missing observation, which every state
explains equally well.
"""

from typing import NamedTuple

import numpy as np

from gpustats._core.arrays import Array
from gpustats.hmm.model import Model


class LogTables(NamedTuple):
    initial: Array  # (S,)
    transition: Array  # (S, S)
    emission: Array  # (V + 1, S)


def log_tables(model: Model) -> LogTables:
    by_symbol = model.emission.log_probabilities.swapaxes(-1, -2)
    emission = np.concatenate([by_symbol, np.zeros_like(by_symbol[..., :1, :])], axis=-2)
    return LogTables(model.log_initial, model.log_transition, emission)


class ScaledTables(NamedTuple):
    """Probabilities for the fast pass, with the states padded to `width`.

    A padding state is entered as often as state 0, so that it does not trip the underflow guard,
    and emits nothing.
    """

    initial: Array  # (width,)
    transition: Array  # (width, width)
    emission: Array  # (V + 1, width), each row divided by its largest entry
    shifts: Array  # (V + 1,), the float64 logarithms of those entries


def scaled_tables(model: Model, dtype: np.dtype, width: int) -> ScaledTables:
    initial, transition, emission = log_tables(model)
    shifts = np.nan_to_num(emission.max(axis=-1), neginf=0)
    states = np.arange(width)
    real = states < model.n_states
    states = np.where(real, states, 0)
    return ScaledTables(
        np.exp(initial)[..., states].astype(dtype),
        np.exp(transition)[..., states[:, None], states].astype(dtype),
        (np.exp(emission - shifts[..., None])[..., states] * real).astype(dtype),
        shifts,
    )


class WideTables(NamedTuple):
    """Probabilities as mantissa * 2**exponent for the careful pass; zero has exponent -inf.

    Transitions are listed by the state they enter, W to a state, so a sparse model costs less.
    """

    initial_mantissas: Array  # (S,)
    initial_exponents: Array
    sources: Array  # (W, S)
    transition_mantissas: Array  # (W, S)
    transition_exponents: Array
    emission_mantissas: Array  # (V + 1, S)
    emission_exponents: Array


def wide_tables(model: Model, dtype: np.dtype) -> WideTables:
    def split(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bits = logs / np.log(2)
        possible = np.isfinite(bits)
        return (possible * np.exp2(np.where(possible, bits, 0) % 1)).astype(dtype), np.floor(bits)

    initial, transition, emission = log_tables(model)
    impossible = np.isneginf(transition)
    most_sources = (~impossible).sum(axis=-2).max(initial=1)
    sources = np.argsort(impossible, axis=-2, kind="stable")[..., :most_sources, :]
    listed = np.take_along_axis(transition, sources, axis=-2)
    return WideTables(*split(initial), sources.astype(np.int32), *split(listed), *split(emission))
