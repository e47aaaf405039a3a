"""Training data and new points: their checks, and where each member's rows are."""

import math
from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.arrays import (
    FLOAT64,
    Array,
    ArrayLike,
    Shape,
    as_array,
    as_rows,
    namespace,
    to_host,
)
from gpustats._runtime.batch import broadcast_batches
from gpustats._runtime.members import Extent
from gpustats._runtime.ragged import checked_lengths
from gpustats._runtime.slices import index_of, row_numbers
from gpustats._runtime.spreading import Arguments, Work
from gpustats.gp._correlation import PER_COLUMN


class Data(NamedTuple):
    x: Array
    y: Array
    point_noise: Array  # or None
    lengths: np.ndarray | None
    outputs: Shape  # y's own last axis, if it has one

    @classmethod
    def checked(
        cls, x: ArrayLike, y: ArrayLike, point_noise: ArrayLike | None, lengths: ArrayLike | None
    ) -> "Data":
        """Checks the shapes. The kernels flag bad values, and `require_valid` then finds them."""
        x, y = as_rows(x, "x"), as_array(y, "y")
        outputs = y.shape[-1:] if y.ndim == x.ndim else ()
        own = x.shape[-2:-1] + outputs
        if y.shape[-len(own) :] != own or outputs == (0,):
            raise ValueError(
                f"y has shape {y.shape} and x {x.shape}; y must be (..., {own[0]}), or "
                f"(..., {own[0]}, outputs) with as many axes as x. For a batch that shares its "
                "points, give x a leading axis of 1 for each batch axis."
            )
        if point_noise is not None:
            point_noise = as_array(point_noise, "point_noise")
            checks.require_trailing(point_noise, "point_noise", own, "to match y")
        if lengths is not None:
            if x.ndim > 2 or any(a is not None and a.ndim > len(own) for a in (y, point_noise)):
                raise ValueError("With lengths, x, y and point_noise are rows, with no batch axes.")
            lengths = checked_lengths(lengths, len(x))
        return cls(x, y, point_noise, lengths, outputs)

    @property
    def n_outputs(self) -> int:
        return self.outputs[0] if self.outputs else 1

    def extents(self) -> tuple[Extent, Extent, Extent]:
        """Of x, y and the point noise."""
        if self.lengths is not None:
            return (Extent.ragged(self.lengths),) * 3
        n_rows, own, noise = self.x.shape[-2], 1 + len(self.outputs), self.point_noise
        return (
            Extent(self.x.shape[:-2], n_rows),
            Extent(self.y.shape[:-own], n_rows),
            Extent(() if noise is None else noise.shape[:-own], n_rows),
        )

    def batch_with(self, priors: Shape) -> Shape:
        x, y, point_noise = (extent.batch_shape for extent in self.extents())
        return broadcast_batches(x=x, y=y, point_noise=point_noise, hyperparameters=priors)

    def n_targets(self) -> int:
        """How many outputs share a matrix: all, if they have the same gaps and noise, or else 1."""
        if self.n_outputs == 1:
            return 1
        marks = np.isnan(to_host(self.y)), to_host(self.point_noise)
        alike = all(mark is None or (mark == mark[..., :1]).all() for mark in marks)
        return self.n_outputs if alike else 1

    def require_valid(self, dtype: np.dtype) -> None:
        checks.require_finite(self.x, "x", dtype)
        checks.require_finite(self.y, "y", dtype, missing=True)
        if self.point_noise is not None:
            checks.require_finite(self.point_noise, "point_noise", dtype)
            remedy = "a variance cannot be negative."
            checks.screen(self.point_noise, lambda v: v < 0, "point_noise", remedy)

    def as_rows(self, batch_shape: Shape, stored: np.dtype) -> "Data":
        """A copy on the host in which each member of the batch has rows of its own."""
        of_x, of_y, of_noise = (extent.locate(batch_shape) for extent in self.extents())

        def copy(array: Array, own: Shape, located: tuple, dtype: np.dtype) -> np.ndarray:
            rows, index = to_host(array).reshape(-1, *own), index_of(*located)
            if isinstance(index, slice):
                return rows[index].astype(dtype, order="C")
            return rows.take(index, axis=0).astype(dtype, copy=False)

        noise = self.point_noise
        return Data(
            copy(self.x, self.x.shape[-1:], of_x, stored),
            copy(self.y, self.outputs, of_y, stored),
            None if noise is None else copy(noise, self.outputs, of_noise, FLOAT64),
            of_x[1].reshape(batch_shape),
            self.outputs,
        )

    def member_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Each member's first row and number of rows, flat. Of data that is `as_rows`."""
        extent = self.extents()[0]
        return extent.locate(extent.batch_shape)

    def take(self, rows: np.ndarray, lengths: np.ndarray) -> "Data":
        """Of data that is `as_rows`."""
        x, y, point_noise = (None if array is None else array[rows] for array in self[:3])
        return Data(x, y, point_noise, lengths, self.outputs)

    def sample(self, size: int) -> "Data":
        """Of data that is `as_rows`: `size` points of each member that has half as many again.

        They are fours of neighbours in the first column, so that short scales show as long ones do.
        """
        first, counts = self.member_rows()
        taken = np.where(counts > 1.5 * size, size, counts)
        rows, starts, fours = (
            row_numbers(first, taken),
            taken.cumsum() - taken,
            np.arange(size // 4),
        )
        for member in np.flatnonzero(taken < counts):
            order = self.x[first[member] :][: counts[member], 0].argsort(kind="stable")
            stride = counts[member] / len(fours)
            places = (fours * stride + (0.618034 * fours) % 1 * (stride - 4)).astype(int)
            own = order[(places[:, None] + np.arange(4)).ravel()]
            rows[starts[member] :][:size] = first[member] + own
        return self.take(rows, taken.reshape(self.extents()[0].batch_shape))

    def joined(self, later: "Data") -> "Data":
        """Each member's rows, and then its later ones. Both are `as_rows`."""
        first, counts = np.stack([self.member_rows(), later.member_rows()], axis=2)
        first[:, 1] += len(self.x)
        x, y, noise = np.concatenate([self.x, later.x]), np.concatenate([self.y, later.y]), None
        if self.point_noise is not None or later.point_noise is not None:
            noise = np.concatenate([self._noise_or_zeros(), later._noise_or_zeros()])
        lengths = counts.sum(axis=1).reshape(self.extents()[0].batch_shape)
        rows = row_numbers(first.ravel(), counts.ravel())
        return Data(x, y, noise, None, self.outputs).take(rows, lengths)

    def _noise_or_zeros(self) -> np.ndarray:
        return np.zeros(self.y.shape) if self.point_noise is None else self.point_noise


class Queries(NamedTuple):
    """New points. Batch axes that only they have are folded into their rows, so that one factor
    serves them all; a member then has `copies` sets of them."""

    x_new: Array
    extent: Extent
    shape: Shape  # of a result for each point
    folded: tuple[int, ...]  # those axes

    @classmethod
    def checked(
        cls, x_new: Array, lengths_new: ArrayLike | None, batch_shape: Shape, n_dims: int
    ) -> "Queries":
        checks.require_trailing(x_new, "x_new", (n_dims,), "to match the columns of x")
        own, n_rows = x_new.shape[:-2], x_new.shape[-2]
        if lengths_new is not None:
            if own:
                raise ValueError("With lengths_new, x_new is rows, with no batch axes.")
            lengths = checked_lengths(lengths_new, n_rows)
            if lengths.shape != batch_shape:
                raise ValueError(
                    f"lengths_new has {len(lengths)} entries, for a batch of shape {batch_shape}."
                )
            return cls(x_new, Extent.ragged(lengths), (n_rows,), ())
        full = broadcast_batches(training=batch_shape, x_new=own)
        padded = (1,) * (len(full) - len(batch_shape)) + batch_shape
        if full == batch_shape:
            return cls(x_new, Extent(own, n_rows), (*full, n_rows), ())
        folded = tuple(i for i, size in enumerate(padded) if size != full[i])
        x_new = x_new.reshape((1,) * (len(full) - len(own)) + x_new.shape)
        kept = tuple(1 if i in folded else size for i, size in enumerate(x_new.shape[:-2]))
        x_new = x_new.transpose(*_order(len(full), folded), len(full), len(full) + 1)
        copies = math.prod(full[i] for i in folded)
        extent = Extent(kept[len(kept) - len(batch_shape) :], copies * n_rows)
        return cls(x_new, extent, (*full, n_rows), folded)

    @property
    def copies(self) -> int:
        return math.prod(self.shape[i] for i in self.folded)

    def unfold(self, results: Array, own: Shape) -> Array:
        """Results in the order of the members and their rows, each of shape `own`, as given."""
        if not self.folded:
            return (
                results if results.shape == self.shape + own else results.reshape(self.shape + own)
            )
        n_axes = len(self.shape) - 1
        order = _order(n_axes, self.folded)
        results = results.reshape(*[self.shape[i] for i in order], self.shape[-1], *own)
        results = results.transpose(*np.argsort(order).tolist(), *range(n_axes, results.ndim))
        return namespace(results).ascontiguousarray(results)


def _order(n_axes: int, folded: tuple[int, ...]) -> list[int]:
    return [i for i in range(n_axes) if i not in folded] + list(folded)


def work_of(arguments: Arguments) -> Work | None:
    """How a call is spread over the chunks of its batch. Shared hyperparameters need all of it."""
    if arguments.get("shared"):
        return None
    x, y = (np.shape(arguments[name]) for name in "xy")
    targets = "NT" if len(y) == max(len(x), 2) else "N"
    axes: dict[str, Any] = {"x": "ND", "y": targets, "point_noise": targets, "x_new": "MD"}
    axes |= {"predictors": "NP"} | {
        name: "N" * bool(np.ndim(arguments.get(name, 0))) for name in ("trials", "offset")
    }
    named = arguments.get("bounds") or ()
    axes["bounds"] = {key: ("D" * str(key).endswith(PER_COLUMN),) * 2 for key in named}
    return Work(axes | dict.fromkeys(("noise", "noise_init", "mean"), ""))
