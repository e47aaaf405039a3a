"""One data set in Dask's chunks, behind a back end of its own.

The primitives that read the rows are sent to each chunk, on whatever device is there, and their
results merged. The others are the reference's. So fits and starts need not know of chunks.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import chunks
from gpustats._runtime.arrays import FLOAT64, Array, working_dtype
from gpustats._runtime.device import Device
from gpustats._runtime.tables import pick
from gpustats.distributions._gaussian import moments
from gpustats.mixture import _reference
from gpustats.mixture._backend import BACKENDS, Call
from gpustats.mixture._data import LABEL, Data, Sample, groups, refuse_bad_values
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import (
    Assignment,
    Group,
    IterationRule,
    PrecisionPath,
    Race,
    Rows,
    State,
    Statistics,
    Survey,
    Worst,
    merge_surveys,
)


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


class ChunkedData(Data):
    """Its rows only stand for the data's. The call is the CPU's, and `device` the chunks'."""

    def __init__(
        self, call: Call, sample: Sample, dtype: DTypeLike | None, check: bool, device: Device
    ) -> None:
        entries = [own for own in (sample.weights, sample.labels) if own is not None]
        if sample.x.ndim > 2 or sample.extent.is_ragged or any(own.ndim > 1 for own in entries):
            raise ValueError(
                "A Dask array must be one data set, (N, D), or have the first axis of the batch. "
                "Here the weights, the labels or the start have one before it."
            )
        call.backend = self._scattered = _Scattered(
            sample, _Site(device, working_dtype(dtype, sample.x))
        )
        super().__init__(call, sample, dtype, check)

    def _place(self) -> None:
        self.rows, self.labels = Rows(self.sample.x, self.sample.weights), self.sample.labels
        self.survey()

    def _refuse_bad_values(self) -> None:
        self._scattered.chunks.reduce(partial(_refuse, self.dtype, self._check))


class _Site(NamedTuple):
    """How a chunk is to be worked on."""

    device: Device
    dtype: np.dtype
    members: Any = None
    most_missing: int = 0

    @contextlib.contextmanager
    def open(
        self, first: int, x: Array, weights: Array | None
    ) -> Iterator[tuple[Call, Rows, Group]]:
        """Every pass is in float64, since only the merged M-step could tell if float32 would do."""
        members = pick(self.members)
        members["n_rows"], members["slot"] = len(x), np.arange(len(members))
        members["path"] = max(members["path"][0], PrecisionPath.EXACT)
        with Call(BACKENDS, self.device, False, x, weights) as call:
            weights = None if weights is None else call.put(weights, FLOAT64)
            x = call.put(x, self.dtype).reshape(len(x), -1)
            [(_, group)] = groups(call, members)
            yield call, Rows(x, weights, self.most_missing, first_number=first), group


class _Scattered:
    def __init__(self, sample: Sample, site: _Site) -> None:
        self.chunks = chunks.Chunks([*(sample.lazy or ()), sample.labels])
        self._x, self._site = sample.x, site

    def __getattr__(self, name: str) -> Any:
        return getattr(_reference, name)

    def _site_of(self, rows: Rows, group: Group) -> _Site:
        return self._site._replace(members=group.members, most_missing=rows.most_missing)

    def survey_rows(self, rows: Rows, group: Group) -> np.ndarray:
        if not group.longest:
            return np.zeros((len(group.members), len(Survey._fields)))
        return self.chunks.reduce(partial(_survey_rows, self._site_of(rows, group)), merge_surveys)

    def survey_columns(self, rows: Rows, group: Group, centres: np.ndarray) -> np.ndarray:
        return self.chunks.reduce(partial(_survey_columns, self._site_of(rows, group), centres))

    def sketch(
        self,
        rows: Rows,
        group: Group,
        frames: np.ndarray,
        whiteners: np.ndarray | None,
        size: int,
        key: np.uint64,
        raw: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        if rows.x is not self._x:  # They are a sample's.
            return _reference.sketch(rows, group, frames, whiteners, size, key, raw)
        site = self._site_of(rows, group)
        winners = self.chunks.reduce(partial(_race, site, frames, size, key, raw), Race.merge)
        return winners.sketch(whiteners, site.dtype)

    def worst_rows(
        self,
        rows: Rows,
        group: Group,
        layout: ParameterLayout,
        parameters: np.ndarray,
        blanks: np.ndarray,
        size: int,
    ) -> Worst:
        site, own = self._site_of(rows, group), parameters[group.members["slot"]]
        return self.chunks.reduce(partial(_worst, site, layout, own, blanks, size), Worst.merge)

    def accumulate(
        self, rows: Rows, group: Group, layout: ParameterLayout, state: State, mode: int
    ) -> Statistics:
        if rows.x is not self._x:  # They are a sample's.
            return _reference.accumulate(rows, group, layout, state, mode)
        key = None if state.assignment is None else state.assignment.key
        site = self._site_of(rows, group)
        parameters = state.parameters[group.members["slot"]]
        return Statistics(
            self.chunks.reduce(partial(_accumulate, site, layout, parameters, mode, key))
        )

    def advance(
        self,
        rows: Rows,
        group: Group,
        layout: ParameterLayout,
        state: State,
        rule: IterationRule,
        most: int,
    ) -> None:
        _reference.update(
            self.accumulate(rows, group, layout, state, rule.mode), group, layout, state, rule
        )


def _refuse(
    dtype: np.dtype, check: bool, first: int, x: Array, weights: Array | None, _: Any
) -> int:
    refuse_bad_values(x, weights, dtype, check)
    return 0


def _survey_rows(site: _Site, first: int, x: Array, weights: Array | None, _: Any) -> np.ndarray:
    with site.open(first, x, weights) as (call, rows, group):
        return call.backend.survey_rows(rows, group)


def _survey_columns(
    site: _Site, centres: np.ndarray, first: int, x: Array, weights: Array | None, _: Any
) -> np.ndarray:
    with site.open(first, x, weights) as (call, rows, group):
        return call.backend.survey_columns(rows, group, call.send(centres))


def _race(
    site: _Site,
    frames: np.ndarray,
    size: int,
    key: np.uint64,
    raw: bool,
    first: int,
    x: Array,
    weights: Array | None,
    _: Any,
) -> Race:
    with site.open(first, x, weights) as (call, rows, group):
        return call.backend.race(rows, group, call.send(frames), size, key, raw)


def _worst(
    site: _Site,
    layout: ParameterLayout,
    parameters: np.ndarray,
    blanks: np.ndarray,
    size: int,
    first: int,
    x: Array,
    weights: Array | None,
    _: Any,
) -> Worst:
    with site.open(first, x, weights) as (call, rows, group):
        return call.backend.worst_rows(rows, group, layout, call.send(parameters), blanks, size)


def _accumulate(
    site: _Site,
    layout: ParameterLayout,
    parameters: np.ndarray,
    mode: int,
    key: np.uint64 | None,
    first: int,
    x: Array,
    weights: Array | None,
    labels: Array | None,
) -> np.ndarray:
    with site.open(first, x, weights) as (call, rows, group):
        call.backend.fastest(rows, layout, False)  # It refuses a model that is too large.
        labels = None if labels is None else call.put(labels, LABEL)
        state = State(
            call.send(parameters), None, None, None if key is None else Assignment(labels, key)
        )
        return whitened_sums(call, rows, group, layout, state, mode)
