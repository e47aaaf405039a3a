"""The sequences of one call, and how they pair with its models."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpustats._latent import spreading
from gpustats._runtime import checks, chunks, share
from gpustats._runtime.arrays import Array, ArrayLike, Shape, as_array, as_rows
from gpustats._runtime.batch import positions
from gpustats._runtime.members import Extent
from gpustats._runtime.spreading import Arguments, Axes, Work
from gpustats.hmm._records import TASK
from gpustats.hmm.general import GeneralModel
from gpustats.hmm.model import Model, require_model


class Pooled(NamedTuple):
    """In place of `lengths`, if each sequence's model is chosen by a key."""

    lengths: np.ndarray | None
    models: np.ndarray


def has_matrix_for_each_row(model: Model, lengths: np.ndarray) -> bool:
    """Whether time-varying transitions go with the packed rows, the last of which needs none."""
    if not model._varies or model.batch_shape[-1:] not in ((), (1,)) or share.current():
        return False
    n_missing = int(lengths.sum()) - model._log_matrices.shape[1]
    return n_missing in (0, 1) and int(np.count_nonzero(lengths)) > 1


class Arrangement(NamedTuple):
    """All that the tasks depend on. It is the key under which their plans are kept."""

    batch_shape: Shape
    extent: Extent  # of the observations
    model_shape: Shape
    entry_shape: Shape
    first_member: int = 0  # in the whole batch, of which this may be a share
    models: bytes | None = None  # each sequence's as int64, if they are `Pooled`
    by_row: bool = False  # whether a sequence's first matrix is that of its first row

    def tasks(self) -> np.ndarray:
        """One for each member, with its whole sequence."""
        tasks = np.zeros(math.prod(self.batch_shape), TASK)
        tasks["first_row"], tasks["n_steps"] = self.extent.locate(self.batch_shape)
        if self.models is None:
            tasks["model"] = positions(self.model_shape, self.batch_shape)
            tasks["entry"] = positions(self.entry_shape, self.batch_shape)
        else:
            tasks["model"] = tasks["entry"] = np.frombuffer(self.models, np.int64)
        tasks["step"] = tasks["first_row"] * self.by_row
        tasks["slot"] = np.arange(len(tasks))
        tasks["member"] = self.first_member + tasks["slot"]
        tasks["table_row"] = tasks["result_row"] = tasks["n_steps"].cumsum() - tasks["n_steps"]
        tasks["first"] = tasks["last"] = 1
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
        found = make(chunks.stand_in(lazy), *arguments)
        return make(lazy, *arguments) if found.arrangement.by_row else found._replace(lazy=lazy)

    @classmethod
    def of(cls, observations: ArrayLike, lengths: ArrayLike | None, symbols: bool) -> "Sequences":
        lengths, models = lengths if type(lengths) is Pooled else (lengths, None)
        array = (as_array if symbols else as_rows)(observations, "observations")
        if array.ndim == 0:
            raise ValueError("observations is a single number; pass (..., T) symbols.")
        if lengths is not None and symbols and array.shape[1:] == (1,):
            array = array[:, 0]
        row_shape = () if symbols else array.shape[-1:]
        extent = Extent.of(array.shape, len(row_shape), lengths, "observations")
        arrangement = Arrangement(extent.batch_shape, extent, (), (), share.first_member())
        if models is not None:
            if models.shape != extent.batch_shape:
                raise ValueError(
                    f"shared has {len(models)} keys, for a batch of {extent.batch_shape}."
                )
            arrangement = arrangement._replace(
                model_shape=(int(models.max(initial=-1)) + 1,), models=models.tobytes()
            )
        return cls(array, row_shape, arrangement)

    @classmethod
    def under(
        cls,
        observations: ArrayLike,
        lengths: ArrayLike | None,
        model: Model,
        name: str = "model",
        go_on: bool = False,
    ) -> "Sequences":
        """If they `go_on` from earlier ones, there is no doubt of their form."""
        require_model(model, name)
        row_shape = model.emission._row_shape(model.n_states)
        array, _, arrangement, _ = found = cls.of(observations, lengths, not row_shape)
        if row_shape:
            checks.require_trailing(array, "observations", row_shape, "to match the emissions")
        elif lengths is None and array.shape[1:] == (1,) and not (go_on or model.batch_shape):
            refuse_a_column(array)
        if model._varies:
            extent = arrangement.extent
            if extent.is_ragged and not go_on and has_matrix_for_each_row(model, extent.lengths):
                arrangement = arrangement._replace(by_row=True)
            longest = arrangement.extent.longest
            model._require_matrices(longest - 1, f"a sequence of {longest} steps")
        if (shape := model.batch_shape) and arrangement.models is not None:
            if len(shape) > 1 or shape < arrangement.model_shape:
                raise ValueError(
                    f"{name} has batch shape {shape}; pass one for each key of shared."
                )
            arrangement = arrangement._replace(model_shape=shape)
        elif shape:
            arrangement = _joined(arrangement, name, shape)._replace(model_shape=shape)
        return found if arrangement is found.arrangement else cls(array, row_shape, arrangement)

    def entered(self, name: str, shape: Shape) -> "Sequences":
        """With entries of that batch shape in place of the model's."""
        return self._replace(arrangement=_joined(self.arrangement, name, shape))

    @property
    def batch_shape(self) -> Shape:
        return self.arrangement.batch_shape

    @property
    def n_matrices(self) -> int:
        """Of time-varying transitions, if every sequence is to lead on to another step."""
        return (
            len(self.observations) if self.arrangement.by_row else self.arrangement.extent.longest
        )

    @property
    def rows_shape(self) -> Shape:
        """The shape of a result with one number for each step."""
        return self.arrangement.extent.rows_shape(self.arrangement.batch_shape)


def refuse_a_column(symbols: Array) -> None:
    if len(symbols) > 1:
        raise ValueError(
            f"observations has shape {symbols.shape}, which may be one sequence, or sequences of "
            "one symbol each. For one, drop the last axis; for several, pass "
            f"lengths=[1] * {len(symbols)}."
        )


def axes_of(arguments: Arguments, takes_symbols: bool) -> Axes:
    """Those of the observations, and of all that goes with them."""
    lengths, weights = arguments.get("lengths"), arguments.get("sample_weight")
    is_by_row = (
        weights is not None and lengths is not None and np.shape(weights) != np.shape(lengths)
    )
    axes = {"observations": "N" if takes_symbols else "ND", "sample_weight": "N" * is_by_row}
    return axes | spreading.axes_of(arguments, "observations")


def work_of(arguments: Arguments, *, pooled: bool = False, n_draw_axes: int = 0) -> Work | None:
    """How a call under a model is spread over the chunks of its batch."""
    if type(model := arguments["model"]) is GeneralModel:
        return Work(
            axes_of(arguments, model._takes_symbols), n_draw_axes, "model" if pooled else None
        )
    require_model(model)
    letters = "ND" if model.emission._row_shape(model.n_states) else "N"
    if (lengths := arguments.get("lengths")) is not None:
        if has_matrix_for_each_row(model, np.asarray(chunks.computed(lengths))):
            return None
    elif letters == "N" and np.shape(arguments["observations"])[1:] == (1,):
        return None  # Only the whole call can tell what a column means.
    return Work(axes_of(arguments, letters == "N"), n_draw_axes, "model" if pooled else None)


def work_by_rows(arguments: Arguments, n_draw_axes: int = 0) -> Work | None:
    """For the functions that give `Logistic` transitions a matrix for each row, as no chunk can."""
    return (
        work_of(arguments, n_draw_axes=n_draw_axes)
        if arguments["transition_predictors"] is None
        else None
    )


pooled_work_of = functools.partial(work_of, pooled=True)


def _joined(arrangement: Arrangement, name: str, shape: Shape) -> Arrangement:
    batch = arrangement.extent.broadcast(**{"observations": arrangement.batch_shape, name: shape})
    return arrangement._replace(batch_shape=batch, entry_shape=shape)
