"""The sequences of one call, and how they pair with its models."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime import checks, chunks, share
from gpustats._runtime.arrays import Array, ArrayLike, Shape, as_array, as_rows
from gpustats._runtime.batch import broadcast_batches, positions
from gpustats._runtime.ragged import checked_lengths
from gpustats._runtime.spreading import Arguments, Work
from gpustats.hmm._records import TASK
from gpustats.hmm.model import Model, require_model


class Arrangement(NamedTuple):
    """All that the tasks depend on. It is the key under which their plans are kept."""

    batch_shape: Shape
    own_shape: Shape  # the observations' batch axes
    lengths: int | bytes  # of all sequences, or of each as int64
    model_shape: Shape
    entry_shape: Shape
    first_member: int = 0  # in the whole batch, of which this may be a share

    @property
    def longest(self) -> int:
        if isinstance(self.lengths, int):
            return self.lengths
        return int(np.frombuffer(self.lengths, np.int64).max(initial=0))

    def tasks(self) -> np.ndarray:
        """One for each member, with its whole sequence."""
        if isinstance(self.lengths, int):
            lengths = np.full(math.prod(self.own_shape), self.lengths)
        else:
            lengths = np.frombuffer(self.lengths, np.int64)
        own = positions(self.own_shape, self.batch_shape)
        tasks = np.zeros(len(own), TASK)
        tasks["first_row"], tasks["n_steps"] = (lengths.cumsum() - lengths)[own], lengths[own]
        tasks["model"] = positions(self.model_shape, self.batch_shape)
        tasks["entry"] = positions(self.entry_shape, self.batch_shape)
        tasks["slot"] = np.arange(len(own))
        tasks["member"] = self.first_member + tasks["slot"]
        tasks["table_row"] = tasks["result_row"] = tasks["n_steps"].cumsum() - tasks["n_steps"]
        tasks["last"] = 1
        return tasks


class Sequences(NamedTuple):
    observations: Array  # as they were passed, with an axis of channels if there are any
    row_shape: Shape
    arrangement: Arrangement
    lazy: Any = None  # the observations if they are a Dask array; the first field then stands in

    @classmethod
    def lazily(
        cls, make: Callable[..., "Sequences"], observations: ArrayLike, *arguments: Any
    ) -> "Sequences":
        """`of` or `under`, without computing a Dask array."""
        lazy = chunks.as_dask(observations)
        if lazy is None:
            return make(observations, *arguments)
        return make(chunks.stand_in(lazy), *arguments)._replace(lazy=lazy)

    @classmethod
    def of(cls, observations: ArrayLike, lengths: ArrayLike | None, symbols: bool) -> "Sequences":
        array = (as_array if symbols else as_rows)(observations, "observations")
        if array.ndim == 0:
            raise ValueError("observations is a single number; pass (..., T) symbols.")
        if lengths is not None and symbols and array.shape[1:] == (1,):
            array = array[:, 0]
        row_shape = () if symbols else array.shape[-1:]
        *batch, n_rows = array.shape[: array.ndim - len(row_shape)]
        first = share.first_member()
        if lengths is None:
            return cls(
                array, row_shape, Arrangement(tuple(batch), tuple(batch), n_rows, (), (), first)
            )
        if batch:
            raise ValueError(
                f"observations has shape {array.shape}; with lengths it must have "
                f"{'one axis' if symbols else 'two axes'}, the sequences one after another."
            )
        each = checked_lengths(lengths, n_rows)
        return cls(
            array, row_shape, Arrangement(each.shape, each.shape, each.tobytes(), (), (), first)
        )

    @classmethod
    def under(
        cls, observations: ArrayLike, lengths: ArrayLike | None, model: Model, name: str = "model"
    ) -> "Sequences":
        require_model(model, name)
        row_shape = model.emission._row_shape(model.n_states)
        array, _, arrangement, _ = cls.of(observations, lengths, not row_shape)
        if row_shape:
            checks.require_trailing(array, "observations", row_shape, "to match the emissions")
        if model._varies:
            longest = arrangement.longest
            model._require_matrices(longest - 1, f"a sequence of {longest} steps")
        if shape := model.batch_shape:
            arrangement = _joined(arrangement, name, shape)._replace(model_shape=shape)
        return cls(array, row_shape, arrangement)

    def entered(self, name: str, shape: Shape) -> "Sequences":
        """With entries of that batch shape in place of the model's."""
        return self._replace(arrangement=_joined(self.arrangement, name, shape))

    @property
    def batch_shape(self) -> Shape:
        return self.arrangement.batch_shape

    @property
    def rows_shape(self) -> Shape:
        """The shape of a result with one number for each step."""
        if isinstance(self.arrangement.lengths, int):
            return *self.batch_shape, self.arrangement.lengths
        return *self.batch_shape[:-1], len(self.observations)


def work_of(arguments: Arguments, *, pooled: bool = False, n_draw_axes: int = 0) -> Work:
    """How a call under a model is spread over the chunks of its batch."""
    require_model(model := arguments["model"])
    letters = "ND" if model.emission._row_shape(model.n_states) else "N"
    return Work({"observations": letters}, n_draw_axes, "model" if pooled else None)


pooled_work_of = functools.partial(work_of, pooled=True)


def _joined(arrangement: Arrangement, name: str, shape: Shape) -> Arrangement:
    batch = broadcast_batches(**{"observations": arrangement.batch_shape, name: shape})
    if isinstance(arrangement.lengths, bytes) and batch[-1:] != arrangement.own_shape:
        raise ValueError(f"{name} has batch shape {shape}, but there is only one length.")
    return arrangement._replace(batch_shape=batch, entry_shape=shape)
