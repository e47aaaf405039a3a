"""Structured arrays of 8-byte fields, in which the families describe their work to kernels."""

import numpy as np


def as_table(records: np.ndarray) -> np.ndarray:
    """A view as a matrix of integers, which kernels take and NumPy copies many times faster."""
    return np.ndarray((len(records), records.itemsize // 8), np.int64, records)


def pick(records: np.ndarray, chosen: np.ndarray | slice = np.s_[:]) -> np.ndarray:
    """A copy of the records at some indices, in a mask or in a slice."""
    table = as_table(records)
    if isinstance(chosen, slice):
        table = table[chosen].copy()
    else:
        table = table.compress(chosen, axis=0) if chosen.dtype == bool else table.take(chosen, 0)
    return np.ndarray(len(table), records.dtype, table)


def largest(field: np.ndarray) -> int:
    """Of some counts, or 0 if there are none. For a few, `max` takes four times as long."""
    return field.item(field.argmax()) if len(field) else 0


def smallest(field: np.ndarray) -> int:
    """Likewise."""
    return field.item(field.argmin()) if len(field) else 0
