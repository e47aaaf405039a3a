"""How the results of a data set's parts merge, whether those are slices or Dask's chunks.

A back end wrapped in `Merging` also takes rows that are `InParts`. So fits and starts need not know
where the rows are.
"""

import abc
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.tables import pick
from gpustats.distributions._gaussian import moments
from gpustats.mixture._backend import Call
from gpustats.mixture._data import groups
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import (
    Assignment,
    Group,
    IterationRule,
    Race,
    Rows,
    State,
    Statistics,
    Worst,
    merge_surveys,
)

Found = TypeVar("Found")


class Part(NamedTuple):
    """Some of a data set's rows on a back end, with the runs that are at work on them."""

    call: Call
    rows: Rows
    group: Group
    labels: Array | None

    @classmethod
    def of(
        cls, call: Call, rows: Rows, members: np.ndarray, path: int, labels: Array | None
    ) -> Self:
        members = pick(members)
        members["first_row"], members["first_entry"], members["n_rows"] = 0, 0, len(rows.x)
        members["path"] = path
        [(_, group)] = groups(call, members)
        return cls(call, rows, group, labels)


class InParts(abc.ABC):
    """In place of `Rows.x`: one data set that is never on the back end all at once."""

    dtype: np.dtype

    @abc.abstractmethod
    def reduce(
        self,
        rows: Rows,
        group: Group,
        work: Callable[[Part], Found],
        merge: Callable[[Found, Found], Found],
    ) -> Found:
        """The work on each part, merged in order. The group's members are all runs on this data."""


class Merging:
    def __init__(self, call: Call) -> None:
        self._call, self._backend = call, call.backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def survey_rows(self, rows: Rows, group: Group) -> np.ndarray:
        if not isinstance(rows.x, InParts):
            return self._backend.survey_rows(rows, group)
        return rows.x.reduce(rows, group, _survey_rows, merge_surveys)

    def survey_columns(self, rows: Rows, group: Group, centres: Array) -> np.ndarray:
        if not isinstance(rows.x, InParts):
            return self._backend.survey_columns(rows, group, centres)
        return rows.x.reduce(rows, group, partial(_survey_columns, centres), operator.add)

    def sketch(
        self,
        rows: Rows,
        group: Group,
        frames: Array,
        whiteners: Array | None,
        size: int,
        key: np.uint64,
        raw: bool = False,
    ) -> tuple[Array, Array]:
        if not isinstance(rows.x, InParts):
            return self._backend.sketch(rows, group, frames, whiteners, size, key, raw)
        winners = rows.x.reduce(rows, group, partial(_race, frames, size, key, raw), Race.merge)
        whiteners = None if whiteners is None else self._call.fetch(whiteners)
        points, weights = winners.sketch(whiteners, rows.x.dtype)
        return self._call.send(points), self._call.send(weights)

    def worst_rows(self, rows: Rows, group: Group, *mixtures: Any) -> Worst:
        if not isinstance(rows.x, InParts):
            return self._backend.worst_rows(rows, group, *mixtures)
        return rows.x.reduce(rows, group, partial(_worst_rows, *mixtures), Worst.merge)

    def accumulate(
        self, rows: Rows, group: Group, layout: ParameterLayout, state: State, mode: int
    ) -> Statistics:
        if not isinstance(rows.x, InParts):
            return self._backend.accumulate(rows, group, layout, state, mode)
        key = None if state.assignment is None else state.assignment.key
        work = partial(_accumulate, layout, state.parameters, mode, key, self._call.on_gpu)
        return rows.x.reduce(rows, group, work, Statistics.merge)

    def advance(
        self,
        rows: Rows,
        group: Group,
        layout: ParameterLayout,
        state: State,
        rule: IterationRule,
        most: int,
    ) -> None:
        if not isinstance(rows.x, InParts):
            return self._backend.advance(rows, group, layout, state, rule, most)
        found = self.accumulate(rows, group, layout, state, rule.mode)
        self._backend.update(found, group, layout, state, rule)


def _survey_rows(part: Part) -> np.ndarray:
    return part.call.backend.survey_rows(part.rows, part.group)


def _survey_columns(centres: Array, part: Part) -> np.ndarray:
    return part.call.backend.survey_columns(part.rows, part.group, part.call.put(centres))


def _race(frames: Array, size: int, key: np.uint64, raw: bool, part: Part) -> Race:
    return part.call.backend.race(part.rows, part.group, part.call.put(frames), size, key, raw)


def _worst_rows(
    layout: ParameterLayout, parameters: Array, blanks: np.ndarray, size: int, part: Part
) -> Worst:
    call, rows, group, _ = part
    return call.backend.worst_rows(rows, group, layout, call.put(parameters), blanks, size)


def _accumulate(
    layout: ParameterLayout,
    parameters: Array,
    mode: int,
    key: np.uint64 | None,
    stay_on_gpu: bool,
    part: Part,
) -> Statistics:
    call, rows, group, labels = part
    call.backend.fastest(rows, layout, False)  # It refuses a model that is too large.
    state = State(
        call.put(parameters), None, None, None if key is None else Assignment(labels, key)
    )
    if not stay_on_gpu:
        return Statistics(whitened_sums(call, rows, group, layout, state, mode))
    found = call.backend.accumulate(rows, group, layout, state, mode)
    return found._replace(sums=found.sums.reshape(len(group.members), *layout.sums_shape))


def whitened_sums(
    call: Call, rows: Rows, group: Group, layout: ParameterLayout, state: State, mode: int
) -> np.ndarray:
    """`accumulate` on the host, with moments that add up whichever kernels took them."""
    found = call.backend.accumulate(rows, group, layout, state, mode)
    sums = call.fetch(found.sums).reshape(len(group.members), *layout.sums_shape).copy()
    if not found.whitened:
        whiteners = layout.split(call.fetch(state.parameters)[group.members["slot"]]).whiteners
        counts, first, second = moments.unpack(sums[..., 1:], layout.n_dims, layout.diagonal)
        with np.errstate(all="ignore"):
            first, second = (
                (whiteners @ first[..., None])[..., 0],
                whiteners @ second @ whiteners.mT,
            )
        sums[..., 1:] = moments.pack(counts, first, second)
    return sums
