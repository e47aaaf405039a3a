"""Joining the results for parts of a batch into the result for all of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpustats._runtime.arrays import is_on_gpu, to_host


def joined(parts: Sequence[Any], axis: int = 0) -> Any:
    """Arrays, records, and tuples and dicts of those, joined along an axis, on the host.

    Histories of different lengths are padded with NaN. Anything else is the same in every part.
    """
    first = parts[0]
    if hasattr(first, "_joined"):
        return first._joined(parts)
    if isinstance(first, np.ndarray) or is_on_gpu(first):
        return _arrays([to_host(part) for part in parts], axis)
    if isinstance(first, dict):
        return {key: joined([part[key] for part in parts], axis) for key in first}
    if isinstance(first, tuple):
        columns = (joined(column, axis) for column in zip(*parts, strict=True))
        whole = getattr(first, "_make", tuple)(columns)
        if hasattr(first, "__dict__"):
            vars(whole).update(joined([vars(part) for part in parts], axis))
        return whole
    if dataclasses.is_dataclass(first) and not isinstance(first, type):
        return type(first)(**joined([vars(part) for part in parts], axis))
    return first


def summed(parts: Sequence[Any]) -> Any:
    """Arrays, and named tuples and dicts of those, added up in float64."""
    first = parts[0]
    if isinstance(first, dict):
        return {key: summed([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple):
        return type(first)(*map(summed, zip(*parts, strict=True)))
    return np.sum(parts, axis=0, dtype=float).astype(first.dtype)


def _arrays(parts: list[np.ndarray], axis: int) -> np.ndarray:
    if len(parts) == 1:
        return parts[0]
    width = max(part.shape[-1] for part in parts)
    if axis < parts[0].ndim - 1 and any(part.shape[-1] < width for part in parts):
        padding = [(0, 0)] * (parts[0].ndim - 1)
        parts = [
            np.pad(part, [*padding, (0, width - part.shape[-1])], constant_values=np.nan)
            for part in parts
        ]
    return np.concatenate(parts, axis)
