"""Rows of probabilities and of logits.

A model keeps each probability with its logarithm, which is the one to compute from: a logit of
-1000 has one, though its probability rounds to zero.
"""

import numpy as np
from scipy.special import log_softmax

from gpustats._runtime import checks
from gpustats._runtime.arrays import FLOAT64, Array, ArrayLike, as_parameter


def from_probabilities(value: ArrayLike, name: str, *axes: str) -> tuple[np.ndarray, np.ndarray]:
    """The checked probabilities, and their logarithms with each row normalised exactly."""
    rows = checks.finite_parameter(value, name, *axes)
    checks.reject(rows < 0, rows, name, "a probability cannot be negative.")
    totals = rows.sum(axis=-1)
    index = checks.first_index(abs(totals - 1) > checks.ROUNDING_TOLERANCE)
    if index is not None:
        raise ValueError(
            f"{checks.entry(name, index)} sums to {totals[index]:.8g}, not 1. Divide it by its "
            "sum, or build the model with from_logits."
        )
    with np.errstate(divide="ignore"):
        return rows, np.log(rows / totals[..., None])


def from_logits(value: ArrayLike, name: str, *axes: str) -> tuple[np.ndarray, np.ndarray]:
    """The softmax over the last axis, and its logarithm."""
    logits = as_parameter(value, name)
    checks.require_axes(logits, name, *axes)
    checks.require_logits(logits, name)
    logs = log_softmax(logits, axis=-1)
    return np.exp(logs), logs


def logits_for(dtype: np.dtype, logits: Array) -> Array:
    """Equivalent logits whose differences survive a cast to `dtype`."""
    if dtype in (logits.dtype, FLOAT64):
        return logits
    logits = logits.astype(FLOAT64)
    with np.errstate(invalid="ignore"):
        return logits - logits.max(axis=-1, keepdims=True)
