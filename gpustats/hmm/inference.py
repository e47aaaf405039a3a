"""Inference in a hidden Markov model."""

import numpy as np
from numpy.typing import DTypeLike

from gpustats._core import checks
from gpustats._core.arrays import Array, ArrayLike, as_array, working_dtype
from gpustats._core.batch import broadcast_batches
from gpustats._core.call import Backends, Call
from gpustats._core.device import Device
from gpustats._core.pieces import Operand, operand
from gpustats._core.ragged import row_bounds
from gpustats.hmm.model import Model

BACKENDS = Backends("gpustats.hmm")


def log_likelihood(
    observations: ArrayLike,
    model: Model,
    *,
    lengths: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The log probability of each sequence, by the forward algorithm.

    A sequence whose probabilities span more than the precision can hold is noticed and redone
    with an exponent for each state, so none is lost to underflow.

    Parameters
    ----------
    observations : (..., T) array
        Symbols from 0 to V - 1. NaN, or a masked entry, is a missing observation.
    model : Model
    lengths : (B,) array, optional
        For a ragged batch, `observations` is the B sequences one after another.
    dtype, device, check
        The common options; see `gpustats`. Integer symbols are computed in float64 by default.

    Returns
    -------
    (...) float64 array
        ``-inf`` for a sequence that the model cannot produce.

    Examples
    --------
    >>> from gpustats.hmm import Categorical
    >>> model = Model([0.5, 0.5], np.eye(2), Categorical([[1, 0], [0.5, 0.5]]))
    >>> np.exp(log_likelihood([0, 0, 1], model, lengths=[2, 1]))
    array([0.625, 0.25 ])
    """
    symbols = as_array(observations, "observations")
    checks.require_type(model, "model", Model, "an hmm.Model")
    dtype = working_dtype(dtype, symbols)
    with Call(BACKENDS, device, check, symbols) as call:
        sequences = _sequences(call, symbols, lengths)
        batch = broadcast_batches(observations=sequences[-1].batch_shape, model=model.batch_shape)
        fast, careful = call.backend.tables(model.n_states, dtype)
        operands = call.derive(model, *fast), call.derive(model, *careful), *sequences
        result = call.map(
            call.backend.log_likelihood,
            batch,
            operands,
            scratch_bytes=call.backend.scratch_bytes(model.n_states),
        )
        if call.needs_a_look():
            _require_symbols(symbols, model.emission.n_symbols)
        return call.give(result, batch)


def _sequences(call: Call, symbols: Array, lengths: ArrayLike | None) -> tuple[Operand, ...]:
    """The symbols, in their own dtype where kernels can read it, and a ragged batch's bounds."""
    stored = np.dtype({"?": "B", "e": "f", "g": "d"}.get(symbols.dtype.char, symbols.dtype.char))
    if lengths is None:
        if symbols.ndim == 0:
            raise ValueError("observations is a single number; pass (..., T) symbols.")
        return (operand(symbols, 1, stored),)
    if symbols.ndim == 0 or symbols.shape[1:] not in ((), (1,)):
        raise ValueError(
            f"observations has shape {symbols.shape}; with lengths it must have one axis, "
            "the sequences one after another."
        )
    bounds = row_bounds(lengths, len(symbols))
    return call.keep(operand(symbols.reshape(-1), 1, stored)), operand(bounds, 1, bounds.dtype)


def _require_symbols(symbols: Array, n_symbols: int) -> None:
    def is_bad(values: np.ndarray) -> np.ndarray:
        outside = (values < 0) | (values >= np.float64(n_symbols))
        return outside | (np.floor(values) < values) if values.dtype.kind == "f" else outside

    remedy = f"the model's symbols are the integers 0 to {n_symbols - 1}. Mark a gap with NaN."
    checks.screen(symbols, is_bad, "observations", remedy)
