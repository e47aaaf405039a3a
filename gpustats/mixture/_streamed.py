"""Data sets on the host that are too large for the card.

Those that fit in a slice go up a few at a time, and stay for all their iterations. A larger one
goes through the card in every pass, a slice at a time.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import executor, pieces
from gpustats._runtime.arrays import FLOAT64, Array
from gpustats._runtime.tables import pick
from gpustats.mixture._backend import Call
from gpustats.mixture._data import LABEL, Data, Sample
from gpustats.mixture._merging import Found, InParts, Merging, Part
from gpustats.mixture._records import Group, Rows


class _Placed(NamedTuple):
    """The rows of some members, and where in them each member's begin."""

    span: slice
    x: Any
    weights: Array | None
    labels: Array | None
    first_rows: np.ndarray
    first_entries: np.ndarray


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
        self.rows, self.labels = Rows(_InSlices(self), self._entries[0]), None
        self.call.backend = Merging(self.call)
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
            x = _InSlices(self, int(first_rows[0]), int(first_entries[0]))
            return _Placed(span, x, self._entries[0], None, first_rows, first_entries)
        return _Placed(span, *self.upload(first_rows, first_entries, counts))

    def upload(
        self, first_rows: np.ndarray, first_entries: np.ndarray, counts: np.ndarray
    ) -> tuple[Array, Array | None, Array | None, np.ndarray, np.ndarray]:
        """Those runs of x, the weights and the labels, and where they begin now."""
        call, entries, entries_at = self.call, list(self._entries), first_entries
        dtypes: tuple[np.dtype, ...] = FLOAT64, LABEL
        for i, dtype in enumerate(dtypes):
            if (own := entries[i]) is not None:
                entries[i], entries_at = executor.put_runs(call, own, first_entries, counts, dtype)
        x, rows_at = executor.put_runs(call, self.x, first_rows, counts, self.dtype)
        return x, entries[0], entries[1], rows_at, entries_at

    def _adopt(self, placed: _Placed) -> None:
        self._placed, self.labels = placed, placed.labels
        self.rows = self.rows._replace(x=placed.x, weights=placed.weights)
        self.members["first_row"][placed.span] = placed.first_rows
        self.members["first_entry"][placed.span] = placed.first_entries


class _InSlices(InParts):
    """One member's rows on the host."""

    def __init__(self, data: StreamedData, first_row: int = 0, first_entry: int = 0) -> None:
        self._data, self._firsts, self.dtype = data, (first_row, first_entry), data.dtype

    def reduce(
        self,
        rows: Rows,
        group: Group,
        work: Callable[[Part], Found],
        merge: Callable[[Found, Found], Found],
    ) -> Found:
        data, call = self._data, self._data.call

        def fetched(span: slice) -> Part:
            firsts = (first + span.start for first in self._firsts)
            x, weights, labels, *_ = data.upload(*np.c_[[*firsts, span.stop - span.start]])
            own = rows._replace(x=x, weights=weights, first_number=span.start)
            return Part.of(call, own, group.members, group.path, labels)

        call.will_read(data.x, data.dtype)
        spans = pieces.spans(group.longest, data.most_rows)
        return executor.merged(merge, map(work, executor.fed(call, spans, fetched)))
