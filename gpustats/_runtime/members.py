"""Where each member of a batch has its rows.

Broadcasting, ragged batches and restarts copy no data: a member only points at a run of rows. Each
family's table for its kernels starts from the two columns of `Extent.locate`.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from gpustats._runtime.arrays import ArrayLike, Shape
from gpustats._runtime.batch import broadcast_batches, positions
from gpustats._runtime.ragged import checked_lengths


class Extent(NamedTuple):
    """How an array's rows are divided among its own batch. Plans are kept under it as a key."""

    batch_shape: Shape
    n_rows: int | bytes  # of every member, or of each as int64

    @classmethod
    def of(cls, shape: Shape, n_row_axes: int, lengths: ArrayLike | None, name: str) -> Self:
        """For an argument of that shape, in which one row has `n_row_axes`."""
        rows_axis = len(shape) - n_row_axes - 1
        if lengths is None:
            return cls(shape[:rows_axis], shape[rows_axis])
        if rows_axis:
            raise ValueError(
                f"{name} has shape {shape}; with lengths it has no batch axes, only the members' "
                "rows one after another."
            )
        return cls.ragged(checked_lengths(lengths, shape[0]))

    @classmethod
    def ragged(cls, lengths: np.ndarray) -> Self:
        return cls(lengths.shape, lengths.astype(np.int64, copy=False).tobytes())

    @property
    def is_ragged(self) -> bool:
        return type(self.n_rows) is bytes

    @property
    def lengths(self) -> np.ndarray:
        """Of its own members, flat."""
        if isinstance(self.n_rows, int):
            return np.full(math.prod(self.batch_shape), self.n_rows)
        return np.frombuffer(self.n_rows, np.int64)

    @property
    def longest(self) -> int:
        return self.n_rows if isinstance(self.n_rows, int) else int(self.lengths.max(initial=0))

    def locate(self, batch_shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        """The first row and the number of rows for each member of a batch that it broadcasts to."""
        own = positions(self.batch_shape, batch_shape)
        if isinstance(self.n_rows, int):
            return own * self.n_rows, np.full(len(own), self.n_rows)
        lengths = self.lengths
        return (lengths.cumsum() - lengths)[own], lengths[own]

    def rows_shape(self, batch_shape: Shape) -> Shape:
        """That of a result with one number for each row of such a batch."""
        if isinstance(self.n_rows, int):
            return *batch_shape, self.n_rows
        return *batch_shape[:-1], int(self.lengths.sum())

    def broadcast(self, **shapes: Shape) -> Shape:
        """The batch of these named shapes. The members of a ragged one are its last axis."""
        batch = broadcast_batches(**shapes)
        if self.is_ragged and batch[-1:] != self.batch_shape:
            name, shape = [*shapes.items()][-1]
            raise ValueError(f"{name} has batch shape {shape}, but there is only one length.")
        return batch
