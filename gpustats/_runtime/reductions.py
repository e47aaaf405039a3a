"""Reductions along the short last axis of a large batch, which NumPy begins anew for each row."""

import functools

import numpy as np

_SHORT = 7  # NumPy adds up to so many numbers one after another, so both ways round alike.
_MANY = 512  # entries


def across(operation: np.ufunc, array: np.ndarray, keepdims: bool = False) -> np.ndarray:
    """`operation.reduce` along the last axis, and several times as fast where that is short."""
    if not 1 < array.shape[-1] <= _SHORT or array.size < _MANY:
        return operation.reduce(array, axis=-1, keepdims=keepdims)
    found = functools.reduce(operation, np.moveaxis(array, -1, 0))
    return found[..., None] if keepdims else found
