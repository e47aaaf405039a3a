"""A pass over some spans, whether their rows are on the back end, the host or Dask's workers."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpustats._latent._backend import BACKENDS, Call
from gpustats._latent.outline import Outline
from gpustats._latent.records import Depth, Mode, Table
from gpustats._latent.rows import Arrays
from gpustats._latent.structure import Structure, structure_of
from gpustats._latent.worst import Worst
from gpustats._runtime import chunks, executor, slices
from gpustats._runtime.arrays import Array
from gpustats._runtime.device import Device
from gpustats._runtime.tables import pick

_STARTS = "first_row", "first_weight", "first_label"
_MOST_BYTES = 2**33  # of a piece's work, which bounds the time of its launches


class _Piece(NamedTuple):
    spans: np.ndarray  # whose runs and points count from the piece's first
    runs: slice
    points: slice
    rows: tuple[Any, Any]  # of the table and of the weights, if they are streamed
    plan: Any


class Source:
    """Some rows, for as long as a call lasts. `device` is for Dask's workers."""

    def __init__(self, call: Call, arrays: Arrays, outline: Outline, device: Device = None) -> None:
        self.call, self.arrays, self.outline, self.device = call, arrays, outline, device
        self.is_lazy = hasattr(arrays.parts[0], "__dask_graph__")
        row_bytes = 16 * (arrays.n_columns + 1)
        self.most_rows = executor.slice_items(call, len(arrays.parts[0]) * row_bytes, row_bytes)
        self._chunks: chunks.Chunks | None = None

    @functools.cached_property
    def table(self) -> Table:
        return self.arrays.table(self.call, self.outline)

    def chunks_for(self, spans: np.ndarray) -> chunks.Chunks:
        """No sequence is divided between chunks."""
        if self._chunks is None:
            x, weights = self.arrays.parts[0], self.arrays.weights
            edges = np.cumsum([0, *x.chunks[0]])
            if self.outline.is_chain:
                bounds = np.unique(np.r_[spans["first_row"], 0, len(x)])
                edges = bounds[bounds.searchsorted(edges)]
            if weights is not None and (spans["first_weight"] != spans["first_row"]).any():
                raise ValueError(
                    "With a Dask array, sample_weight cannot have batch axes of its own."
                )
            self._chunks = chunks.Chunks([*self.arrays.parts, weights], np.unique(edges).tolist())
        return self._chunks


class Pass:
    """Over some spans, which are in order of their runs."""

    def __init__(
        self,
        source: Source,
        structure: Structure,
        spans: np.ndarray,
        n_runs: int,
        labels: Array | None = None,
        kept: dict[Any, Any] | None = None,
    ) -> None:
        """A plan for all the spans at once is `kept` there, for later calls."""
        self._source, self._structure, self._spans, self._n_runs = source, structure, spans, n_runs
        self._labels = labels
        key = structure, source.call.place
        wanted, self._pieces = (kept or {}).get(key, (0, []))
        if source.is_lazy or (
            self._pieces and not source.most_rows and wanted <= self._budget(wanted)
        ):
            return
        wanted, each = self._cut()
        self._pieces = [*map(self._piece, each)]
        if kept is not None and len(each) == 1 and not source.most_rows:
            kept.clear()
            kept[key] = wanted, self._pieces

    def sums(self, points: Array, depth: int = Depth.CURVATURE, mode: int = Mode.SOFT) -> Array:
        """Each run's, on the back end as the points are."""
        source = self._source
        if source.is_lazy:
            return self._of_chunks(functools.partial(_sums, depth, mode), points, operator.add)
        totals = None
        for piece, (*_, sums) in self._results(points, mode, depth):
            if len(self._pieces) == 1 and len(sums) == self._n_runs:
                return sums
            if totals is None:
                totals = source.call.xp.zeros((self._n_runs, sums.shape[1]))
            totals[piece.runs] = totals[piece.runs] + sums
            del _
        return totals

    def columns(self, points: Array, mode: int, wanted: slice, dtype: np.dtype) -> Array:
        """Those of the work table, as (rows, columns), where the user's results go."""
        call, first = self._source.call, 0
        found = call.result_xp.empty(
            (int(self._spans["n_rows"].sum()), wanted.stop - wanted.start), dtype
        )
        for _, (table, work, _) in self._results(points, mode, Depth.NONE):
            own = call.xp.ascontiguousarray(work[wanted].T, dtype)
            executor.store(found, slice(first, first := first + len(own)), own)
            del table, work, own
        return found

    def worst(self, points: Array) -> Worst:
        """Of a mixture."""
        if self._source.is_lazy:
            return self._of_chunks(Pass.worst, points, Worst.merged)
        call, outline = self._source.call, self._structure.outline
        found = Worst.none(self._n_runs, self._source.arrays.n_columns)
        for piece, (table, work, _) in self._results(points, Mode.SOFT, Depth.NONE):
            before = Worst._make(array[piece.runs] for array in found)
            after = before.merged(Worst.of(call, table, piece.spans, work[0], outline))
            for array, own in zip(before, after, strict=True):
                array[...] = own
            del table, work
        return found

    def _of_chunks(
        self, method: Callable[["Pass", Array], Any], points: Array, merge: Callable[..., Any]
    ) -> Any:
        source = self._source
        options = self._structure.outline, source.arrays.widths, source.device, self._n_runs, method
        job = functools.partial(_of_chunk, options, self._spans, points)
        return source.chunks_for(self._spans).reduce(job, merge)

    def _results(
        self, points: Array, mode: int, depth: int
    ) -> Iterator[tuple[_Piece, tuple[Table, Array, Array]]]:
        source, structure, call = self._source, self._structure, self._source.call

        def streamed(piece: _Piece) -> tuple[_Piece, Table]:
            return piece, source.arrays.at(*piece.rows).table(call, structure.outline)

        if source.most_rows:
            tables = executor.fed(call, self._pieces, streamed)
        else:
            tables = ((piece, source.table) for piece in executor.paced(call, self._pieces))
        for piece, table in tables:
            plan = piece.plan or call.backend.plan(structure, piece.spans, _length(piece.runs))
            table, own = table._replace(labels=self._labels), points[piece.points]
            yield piece, (table, *call.backend.expect(structure, table, plan, own, mode, depth))

    def _budget(self, wanted: int) -> int:
        return min(executor.piece_bytes(self._source.call, wanted), _MOST_BYTES)

    def _cut(self) -> tuple[int, list[np.ndarray]]:
        """The bytes of the whole, and its pieces. Only a mixture's spans may be divided."""
        source, spans, structure = self._source, self._spans, self._structure
        row_bytes, span_bytes = source.call.backend.costs(structure)
        wanted = row_bytes * int(spans["n_rows"].sum()) + span_bytes * len(spans)
        budget = self._budget(wanted)
        if source.most_rows:
            budget = min(budget, source.most_rows * row_bytes)
        if wanted <= budget:
            return wanted, [spans]
        if not structure.outline.is_chain:
            most = max((budget - span_bytes) // row_bytes, 64)
            counts = np.maximum(-(-spans["n_rows"] // most), 1)
            starts = most * slices.row_numbers(0 * counts, counts)
            spans = pick(spans, np.arange(len(spans)).repeat(counts))
            spans["n_rows"] = (spans["n_rows"] - starts).clip(max=most)
            for name in _STARTS:
                spans[name] += starts
        costs = row_bytes * spans["n_rows"] + span_bytes
        return wanted, [spans[own] for own in slices.spans_within(costs, budget)]

    def _piece(self, spans: np.ndarray) -> _Piece:
        spans, source, ranges, rows = pick(spans), self._source, [], []
        for name in "run", "point":
            own = spans[name]
            ranges.append(slice(int(own.min()), int(own.max()) + 1) if len(own) else slice(0, 0))
            own -= ranges[-1].start
        if not source.most_rows:
            plan = source.call.backend.plan(self._structure, spans, _length(ranges[0]))
            return _Piece(spans, ranges[0], ranges[1], (None, None), plan)
        for name in _STARTS[:2]:
            index, spans[name] = slices.covering(spans[name], spans["n_rows"])
            rows.append(index)
        return _Piece(spans, ranges[0], ranges[1], (rows[0], rows[1]), None)


def _length(span: slice) -> int:
    return span.stop - span.start


def _of_chunk(
    options: tuple[Any, ...], spans: np.ndarray, points: np.ndarray, first: int, *parts: Array
) -> Any:
    outline, widths, device, n_runs, method = options
    spans = pick(spans)
    starts, stops = (
        (edges - first).clip(0, len(parts[0]))
        for edges in (spans["first_row"], spans["first_row"] + spans["n_rows"])
    )
    spans["first_row"], spans["first_weight"], spans["n_rows"] = starts, starts, stops - starts
    with Call(BACKENDS, device, False, *parts) as call:
        source = Source(call, Arrays(parts[:-1], parts[-1], widths), outline)
        own = Pass(source, structure_of(outline), pick(spans, stops > starts), n_runs)
        return method(own, call.send(points))


def _sums(depth: int, mode: int, own: Pass, points: Array) -> np.ndarray:
    return own._source.call.fetch(own.sums(points, depth, mode)).copy()
