"""Cutting a batch into pieces, so that the memory a call needs stays bounded."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpustats._runtime import share
from gpustats._runtime.arrays import Array, Shape, namespace

# The scratch memory of one piece on a CPU, where small ones stay in the cache.
CPU_PIECE_BYTES = 2**24
# Keeps a launch within the limit on a grid's size.
MAX_PIECE_MEMBERS = 2**28


@dataclass(slots=True)
class Piece:
    """The members first, ..., first + count - 1 of a flattened batch.

    A primitive gets a piece, and arrays whose leading axis is `count`, or 1 where all members
    share the array. Its results have a leading axis of `count`.
    """

    first: int
    count: int
    flag: int | None = None  # the address at which kernels report a suspicious value

    @property
    def first_member(self) -> int:
        """The number that counts its first member's draws."""
        return self.first + share.first_member()


@dataclass(slots=True)
class Operand:
    """An array, or a named tuple of arrays, with its batch axes flattened into one."""

    values: Any
    batch_shape: Shape
    dtype: np.dtype | None = None  # to cast to; None if it is on the back end and ready


ABSENT = Operand(None, ())  # The primitive gets None.


def operand(array: Array, own_axes: int, dtype: np.dtype | None = None) -> Operand:
    shape = array.shape
    split = len(shape) - own_axes
    if split != 1:
        array = array.reshape(math.prod(shape[:split]), *shape[split:])
    return Operand(array, shape[:split], dtype)


def spans(total: int, size: int) -> Iterator[slice]:
    """Slices of at most `size` that cover `total`. There is always one, if only an empty one."""
    size = max(size, 1)
    return (slice(start, min(start + size, total)) for start in range(0, max(total, 1), size))


def boxes(shape: Shape, size: int) -> Iterator[tuple[slice, ...]]:
    """Slices of all the axes that cover `shape` in C order, with at most `size` entries each."""
    split, inner = len(shape), 1
    while split > 1 and inner * shape[split - 1] <= size:
        split, inner = split - 1, inner * shape[split - 1]
    for outer in np.ndindex(shape[: split - 1]):
        for span in spans(shape[split - 1], size // inner):
            yield *(slice(i, i + 1) for i in outer), span, *(slice(0, n) for n in shape[split:])


def apply(function: Any, values: Any) -> Any:
    """`function` of an array, or of each array in some tuples. None stays None."""
    if isinstance(values, tuple):
        return getattr(values, "_make", tuple)(apply(function, value) for value in values)
    return None if values is None else function(values)


def arrays_of(values: Any) -> list[Array]:
    """Those that `apply` finds."""
    if isinstance(values, tuple):
        return [array for value in values for array in arrays_of(value)]
    return [] if values is None else [values]


def member_bytes(values: Any) -> int:
    return sum(array.nbytes // max(array.shape[0], 1) for array in arrays_of(values))


def members(source: Operand, batch_shape: Shape, span: slice) -> Any:
    """What the members in `span` of the broadcast batch get of `source`."""
    own = math.prod(source.batch_shape)
    if own == 1:
        return source.values
    if own == math.prod(batch_shape) or span.stop == span.start:
        return apply(lambda array: array[span], source.values)
    xp = namespace(arrays_of(source.values)[0])
    flat, index, stride = xp.arange(span.start, span.stop), 0, 1
    for size, own_size in zip(batch_shape[::-1], source.batch_shape[::-1], strict=False):
        if own_size > 1:
            index = index + flat % size * stride
        flat, stride = flat // size, stride * own_size
    return apply(lambda array: array[index], source.values)


def widened(history: np.ndarray, width: int) -> np.ndarray:
    """With its rows cut to that width, or padded with NaN."""
    if history.shape[1] >= width:
        return history[:, :width]
    return np.pad(history, [(0, 0), (0, width - history.shape[1])], constant_values=np.nan)


def concatenate(parts: list[Any], axis: int = 0) -> Any:
    """Join the results of several pieces: arrays, None, or tuples of those."""
    first = parts[0]
    if len(parts) == 1 or first is None:
        return first
    if not isinstance(first, tuple):
        return namespace(first).concatenate(parts, axis=axis)
    joined = [concatenate(list(column), axis) for column in zip(*parts, strict=True)]
    return getattr(first, "_make", tuple)(joined)
