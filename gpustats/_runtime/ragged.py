"""Ragged batches: the members' rows one after another, and how many rows each has."""

import itertools
from collections.abc import Sequence

import numpy as np

from gpustats._runtime import checks, frames
from gpustats._runtime.arrays import Array, ArrayLike, as_array, is_on_gpu, namespace, to_host


def checked_lengths(lengths: ArrayLike, n_rows: int) -> np.ndarray:
    """As int64, on the host."""
    lengths = to_host(as_array(lengths, "lengths"))
    if lengths.ndim != 1:
        raise ValueError(f"lengths has shape {lengths.shape}; pass one length per member.")
    valid = (lengths >= 0) & (lengths <= np.int64(n_rows))
    valid = valid & (lengths == np.round(lengths)) if lengths.dtype.kind == "f" else valid
    checks.reject(~valid, lengths, "lengths", f"it must be a whole number from 0 to {n_rows}.")
    counts = lengths.astype(np.int64, copy=False)
    if counts.sum() != n_rows:
        raise ValueError(f"lengths sums to {counts.sum()}, but there are {n_rows} rows.")
    return counts


_KINDS = {"U": "text", "O": "text", "M": "dates", "m": "durations"}  # The others are numbers.


def pack(sequences: Sequence[ArrayLike]) -> tuple[Array, np.ndarray]:
    """Join arrays of different lengths into the rows and ``lengths`` of a ragged batch.

    Parameters
    ----------
    sequences : list of arrays
        They may differ in their first axis only. Data frames take the first one's columns, by name.

    Returns
    -------
    rows : array
        The concatenation; on the GPU if any of the arrays was.
    lengths : (B,) NumPy array

    Examples
    --------
    >>> pack([[0, 1, 1], [2]])
    (array([0, 1, 1, 2]), array([3, 1]))
    """
    sequences = frames.in_order(list(sequences), None, "sequences")
    arrays = [_as_rows(value, f"sequences[{i}]") for i, value in enumerate(sequences)]
    for i, array in enumerate(arrays):
        if array.ndim == 0:
            raise ValueError(f"sequences[{i}] is a single number; pass a list of arrays.")
    lengths = np.array([len(array) for array in arrays], dtype=np.int64)
    # An empty list has neither a dtype nor columns of its own.
    filled = {i: array for i, array in enumerate(arrays) if len(array)}
    if not filled:
        return (arrays[0] if arrays else np.empty(0)), lengths
    first = next(iter(filled.values()))
    for i, array in filled.items():
        if array.shape[1:] != first.shape[1:]:
            raise ValueError(
                f"sequences[{i}] has shape {array.shape} and an earlier one {first.shape}; "
                "they may differ in their first axis only."
            )
        if _KINDS.get(array.dtype.kind) != _KINDS.get(first.dtype.kind):
            raise TypeError(
                f"sequences[{i}] holds {array.dtype} and an earlier one {first.dtype}; pass only "
                "real numbers, only text, only dates or only durations."
            )
    xp = namespace(next(filter(is_on_gpu, arrays), first))
    return xp.concatenate([xp.asarray(array) for array in filled.values()]), lengths


def _as_rows(value: ArrayLike, name: str) -> Array:
    """Dates and text stay as they are, for the functions that take those."""
    array = frames.as_numpy(value, name) if frames.is_series(value) else value
    array = (
        np.asarray(array) if isinstance(array, list | tuple) and str in map(type, array) else array
    )
    kind = array.dtype.kind if isinstance(array, np.ndarray) else ""
    is_text = kind == "O" and frames.holds_symbols(value)
    return array if is_text or kind in ("M", "m", "U") else as_array(value, name)


def unpack(rows: ArrayLike, lengths: ArrayLike) -> list[Array]:
    """Split the rows of a ragged batch into a list with one view per member.

    Parameters
    ----------
    rows : (sum of lengths, ...) array
    lengths : (B,) integers

    Examples
    --------
    >>> unpack([0, 1, 1, 2], [3, 1])
    [array([0, 1, 1]), array([2])]
    """
    rows = as_array(rows, "rows")
    if rows.ndim == 0:
        raise ValueError("rows is a single number; pass an array with at least one axis.")
    edges = [0, *checked_lengths(lengths, len(rows)).cumsum().tolist()]
    return [rows[start:stop] for start, stop in itertools.pairwise(edges)]
