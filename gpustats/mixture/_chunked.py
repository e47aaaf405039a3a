"""One data set in chunks, behind a back end of its own.

The primitives that read the rows are sent to each chunk, on whatever device is there, and their
results merged. The others are the reference's. So fits and starts need not know of chunks.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpustats._core import chunks
from gpustats._core.arrays import FLOAT64, Array, working_dtype
from gpustats._core.call import Call
from gpustats._core.device import Device
from gpustats._gaussian import moments
from gpustats.mixture import _reference
from gpustats.mixture._data import BACKENDS, Data, Sample, groups, refuse_bad_values
from gpustats.mixture._layout import Layout
from gpustats.mixture._records import (
    SURVEY_MAXIMA,
    Assignment,
    Group,
    Route,
    Rows,
    Rule,
    State,
    Statistics,
    Survey,
    pick,
)
from gpustats.mixture._reference.drawing import Race, race


@contextlib.contextmanager
def opened(sample: Sample, dtype: DTypeLike | None, device: Device, check: bool) -> Iterator[Data]:
    """The sample on its back end: whole if it can be, and else in chunks."""
    is_one = sample.x.ndim == 2 and sample.bounds is None
    is_one &= all(
        entries is None or entries.ndim == 1 for entries in (sample.weights, sample.labels)
    )
    if sample.lazy is not None and not is_one:
        raise ValueError(
            "A Dask array must be one data set, (N, D), with no lengths or batch axes. Fit a batch "
            "of data sets under dask.array.map_blocks."
        )
    n_bytes = sample.x.size * working_dtype(dtype, sample.x).itemsize
    if sample.lazy is None and not (is_one and chunks.exceeds_card(sample.x, n_bytes, device)):
        with sample.call(device, check) as call:
            yield Data(call, sample, dtype, check)
        return
    with Call(BACKENDS, "cpu", check) as call:
        call.backend = _Scattered(sample, _Site(device, working_dtype(dtype, sample.x)))
        yield _ChunkedData(call, sample, dtype, check)


def whitened_sums(
    call: Call, rows: Rows, group: Group, layout: Layout, state: State, mode: int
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


class _ChunkedData(Data):
    """Its rows only stand for the data's."""

    def _place(self) -> None:
        self.rows, self.labels = Rows(self.sample.x, self.sample.weights), self.sample.labels
        self.survey()

    def _refuse_bad_values(self) -> None:
        self.call.backend.chunks.reduce(partial(_refuse, self.dtype, self._check))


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
        members["route"] = max(members["route"][0], Route.EXACT)
        with Call(BACKENDS, self.device, False, x, weights) as call:
            weights = None if weights is None else call.put(weights, FLOAT64)
            x = call.put(x, self.dtype).reshape(len(x), -1)
            [(_, group)] = groups(call, members)
            yield call, Rows(x, weights, self.most_missing, first_number=first), group


class _Scattered:
    def __init__(self, sample: Sample, site: _Site) -> None:
        self.chunks = chunks.Chunks([*(sample.lazy or (sample.x, sample.weights)), sample.labels])
        self._x, self._site = sample.x, site

    def __getattr__(self, name: str) -> Any:
        return getattr(_reference, name)

    def _site_of(self, rows: Rows, group: Group, on_cpu: bool = False) -> _Site:
        """Only the reference can count its draws from the middle of a data set."""
        site = self._site._replace(members=group.members, most_missing=rows.most_missing)
        return site._replace(device="cpu") if on_cpu else site

    def survey_rows(self, rows: Rows, group: Group) -> np.ndarray:
        if not group.longest:
            return np.zeros((len(group.members), len(Survey._fields)))
        return self.chunks.reduce(partial(_survey_rows, self._site_of(rows, group)), _merge_surveys)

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
    ) -> tuple[np.ndarray, np.ndarray]:
        site = self._site_of(rows, group, on_cpu=True)
        winners = self.chunks.reduce(partial(_race, site, frames, size, key), Race.merge)
        return winners.sketch(whiteners, site.dtype)

    def accumulate(
        self, rows: Rows, group: Group, layout: Layout, state: State, mode: int
    ) -> Statistics:
        if rows.x is not self._x:  # They are a sketch's.
            return _reference.accumulate(rows, group, layout, state, mode)
        key = None if state.assignment is None else state.assignment.key
        site = self._site_of(rows, group, on_cpu=key is not None)
        parameters = state.parameters[group.members["slot"]]
        return Statistics(
            self.chunks.reduce(partial(_accumulate, site, layout, parameters, mode, key))
        )

    def advance(
        self, rows: Rows, group: Group, layout: Layout, state: State, rule: Rule, most: int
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


def _merge_surveys(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.where(SURVEY_MAXIMA, np.maximum(a, b), a + b)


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
    first: int,
    x: Array,
    weights: Array | None,
    _: Any,
) -> Race:
    with site.open(first, x, weights) as (_, rows, group):
        return race(rows, group, frames, size, key)


def _accumulate(
    site: _Site,
    layout: Layout,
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
        state = State(
            call.send(parameters), None, None, None if key is None else Assignment(labels, key)
        )
        return whitened_sums(call, rows, group, layout, state, mode)
