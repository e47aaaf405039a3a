"""Data sets on the host that are too large for the card.

Those that fit in a slice go up a few at a time, and stay for all their iterations. A larger one
goes through the card in every pass, behind a back end that merges the results of its slices.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import executor, pieces, slices
from gpustats._runtime.arrays import FLOAT64, Array
from gpustats._runtime.tables import as_table, pick
from gpustats.mixture._backend import Call
from gpustats.mixture._data import LABEL, Data, Sample
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import (
    Group,
    IterationRule,
    Race,
    Rows,
    State,
    Statistics,
    Worst,
    merge_surveys,
)


class _Placed(NamedTuple):
    """The rows of some members, and where in them each member's begin."""

    span: slice
    x: Any
    weights: Array | None
    labels: Array | None
    first_rows: np.ndarray
    first_entries: np.ndarray


class _OnHost(NamedTuple):
    """In place of `Rows.x`: one member's rows, which are still to be uploaded."""

    first_row: int
    first_entry: int
    dtype: np.dtype


class StreamedData(Data):
    """Its `rows`, and its members' places in them, are those of the span that `each` last gave."""

    is_whole = False

    def __init__(
        self, call: Call, sample: Sample, dtype: DTypeLike | None, check: bool, most_rows: int
    ) -> None:
        self.most_rows = most_rows
        super().__init__(call, sample, dtype, check)

    def _place(self) -> None:
        x, weights, labels = self.sample.x, self.sample.weights, self.sample.labels
        self.x, self._origins = x.reshape(-1, self.n_dims), pick(self.members)
        self._entries = [None if own is None else own.reshape(-1) for own in (weights, labels)]
        self._placed: _Placed | None = None
        self.rows, self.labels = Rows(_OnHost(0, 0, self.dtype), self._entries[0]), None
        self.call.backend = _Streaming(self)
        if weights is not None:
            self.survey()

    def each(self, spans: Iterable[slice]) -> Iterator[slice]:
        outer = self._placed  # A survey may begin in the middle of a fit.
        for placed in executor.fed(self.call, spans, self._fetched):
            self._adopt(placed)
            yield placed.span
        if outer is not None:
            self._adopt(outer)
        self._placed = outer

    def _fetched(self, span: slice) -> _Placed:
        first_rows, first_entries, counts = (
            self._origins[name][span] for name in ("first_row", "first_entry", "n_rows")
        )
        if counts.sum() > self.most_rows:
            x = _OnHost(int(first_rows[0]), int(first_entries[0]), self.dtype)
            return _Placed(span, x, self._entries[0], None, first_rows, first_entries)
        return _Placed(span, *self.upload(first_rows, first_entries, counts))

    def upload(
        self, first_rows: np.ndarray, first_entries: np.ndarray, counts: np.ndarray
    ) -> tuple[Array, Array | None, Array | None, np.ndarray, np.ndarray]:
        """Those runs of x, the weights and the labels, and where they begin now."""
        (x, rows_at), entries_at = slices.take(self.x, first_rows, counts), first_entries
        entries = list(self._entries)
        dtypes: tuple[np.dtype, ...] = FLOAT64, LABEL
        for i, dtype in enumerate(dtypes):
            if entries[i] is not None:
                own, entries_at = slices.take(entries[i], first_entries, counts)
                entries[i] = self.call.put(own, dtype)
        return self.call.put(x, self.dtype), entries[0], entries[1], rows_at, entries_at

    def _adopt(self, placed: _Placed) -> None:
        self._placed, self.labels = placed, placed.labels
        self.rows = self.rows._replace(x=placed.x, weights=placed.weights)
        self.members["first_row"][placed.span] = placed.first_rows
        self.members["first_entry"][placed.span] = placed.first_entries


class _Streaming:
    """The GPU's back end, for rows that may be on the host."""

    def __init__(self, data: StreamedData) -> None:
        self._data, self._call, self._backend = data, data.call, data.call.backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def _slices(self, rows: Rows, group: Group) -> Iterator[tuple[Rows, Group, Array | None]]:
        """With their labels. The group's members are all restarts on the same rows."""
        data, call, source = self._data, self._call, rows.x

        def fetched(span: slice) -> tuple[Rows, Group, Array | None]:
            runs = source.first_row + span.start, source.first_entry + span.start
            x, weights, labels, *_ = data.upload(*np.c_[[*runs, span.stop - span.start]])
            members = pick(group.members)
            members["first_row"], members["first_entry"], members["n_rows"] = 0, 0, len(x)
            part = Group(members, call.send(as_table(members)), group.path, len(x))
            return rows._replace(x=x, weights=weights, first_number=span.start), part, labels

        call.will_read(data.x, data.dtype)
        return executor.fed(call, pieces.spans(group.longest, data.most_rows), fetched)

    def survey_rows(self, rows: Rows, group: Group) -> np.ndarray:
        if not isinstance(rows.x, _OnHost):
            return self._backend.survey_rows(rows, group)
        parts = [self._backend.survey_rows(*part[:2]) for part in self._slices(rows, group)]
        return functools.reduce(merge_surveys, parts)

    def survey_columns(self, rows: Rows, group: Group, centres: Array) -> np.ndarray:
        if not isinstance(rows.x, _OnHost):
            return self._backend.survey_columns(rows, group, centres)
        survey = self._backend.survey_columns
        with np.errstate(all="ignore"):
            return np.sum([survey(*part[:2], centres) for part in self._slices(rows, group)], 0)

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
        if not isinstance(rows.x, _OnHost):
            return self._backend.sketch(rows, group, frames, whiteners, size, key, raw)
        winners: Race | None = None
        for part, members, _ in self._slices(rows, group):
            race = self._backend.race(part, members, frames, size, key, raw)
            winners = race if winners is None else winners.merge(race)
        assert winners is not None
        whiteners = None if whiteners is None else self._call.fetch(whiteners)
        points, weights = winners.sketch(whiteners, rows.x.dtype)
        return self._call.send(points), self._call.send(weights)

    def worst_rows(self, rows: Rows, group: Group, *mixtures: Any) -> Worst:
        if not isinstance(rows.x, _OnHost):
            return self._backend.worst_rows(rows, group, *mixtures)
        parts = (self._backend.worst_rows(*own[:2], *mixtures) for own in self._slices(rows, group))
        return functools.reduce(Worst.merge, parts)

    def accumulate(
        self, rows: Rows, group: Group, layout: ParameterLayout, state: State, mode: int
    ) -> Statistics:
        if not isinstance(rows.x, _OnHost):
            return self._backend.accumulate(rows, group, layout, state, mode)
        shape, total = (len(group.members), *layout.sums_shape), None
        for part, members, labels in self._slices(rows, group):
            assignment = state.assignment and state.assignment._replace(labels=labels)
            own = state._replace(assignment=assignment)
            found = self._backend.accumulate(part, members, layout, own, mode)
            found = found._replace(sums=found.sums.reshape(shape))
            total = found if total is None else total.merge(found)
        assert total is not None
        return total

    def advance(
        self,
        rows: Rows,
        group: Group,
        layout: ParameterLayout,
        state: State,
        rule: IterationRule,
        most: int,
    ) -> None:
        if not isinstance(rows.x, _OnHost):
            return self._backend.advance(rows, group, layout, state, rule, most)
        found = self.accumulate(rows, group, layout, state, rule.mode)
        self._backend.update(found, group, layout, state, rule)
