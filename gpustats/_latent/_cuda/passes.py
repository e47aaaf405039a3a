"""The launches of an E-step."""

from typing import Any, NamedTuple

import cupy
import numpy as np

from gpustats._latent._cuda.kernels import (
    kernel,
    kernels_for,
    lanes_a_join,
    launch,
    threads_a_transfer,
)
from gpustats._latent.records import Depth, Form, Layout, Mode, Table, Term
from gpustats._latent.structure import Structure
from gpustats._runtime.arrays import Array, upload
from gpustats._runtime.launch import WARP_SIZE, Kernel
from gpustats._runtime.records import by_value
from gpustats._runtime.tables import as_table, pick

# A warp adds up that many rows, or four times as many of a span that fills the card by itself.
_PART_ROWS, _LONG_SPAN = 256, 2**17
_SEGMENT_ROWS, _SEGMENT_ROWS_A_STATE = 32, 8  # at least
_PARTS_FOR_A_THREAD = 8  # With more in a run, a warp merges each sum.


class Parts(NamedTuple):
    spans: Array
    size: int  # how many there are

    @classmethod
    def of(cls, spans: np.ndarray, part_rows: np.ndarray) -> tuple["Parts", np.ndarray]:
        """Also how many each span has, which is never none."""
        counts = np.maximum(-(-spans["n_rows"] // part_rows), 1)
        spans["part_rows"], spans["first_part"] = part_rows, counts.cumsum() - counts
        return cls(upload(as_table(spans)), int(counts.sum())), counts


class Plan(NamedTuple):
    rows: Parts  # for the kernels that take each row by itself
    segments: Parts | None
    ends: Array  # of each run's parts
    most_parts: int
    least_parts: int
    n_rows: int


def costs(structure: Structure) -> tuple[int, int]:
    n = structure.outline.n_all * structure.outline.is_chain
    each = structure.n_work_columns + structure.n_sums / _PART_ROWS + n * (n + 2) / _SEGMENT_ROWS
    return int(8 * each) + 1, 8 * (2 * structure.n_sums + structure.n_prepared + n * (n + 2) + 20)


def plan(structure: Structure, spans: np.ndarray, n_runs: int) -> Plan:
    spans, segments = pick(spans), None
    counts = spans["n_rows"]
    spans["first_work"], n_rows = counts.cumsum() - counts, int(counts.sum())
    if structure.outline.is_chain:
        least = max(_SEGMENT_ROWS, _SEGMENT_ROWS_A_STATE * structure.outline.n_all)
        segments = Parts.of(spans, np.maximum(np.sqrt(counts).astype(np.int64), least))[0]
        spans = _merged(spans)
    rows, counts = Parts.of(spans, np.where(spans["n_rows"] < _LONG_SPAN, 1, 4) * _PART_ROWS)
    each = np.bincount(spans["run"], counts, n_runs).astype(np.int64)
    return Plan(
        rows, segments, upload(each.cumsum()), each.max(initial=0), each.min(initial=1), n_rows
    )


def _merged(spans: np.ndarray) -> np.ndarray:
    """The sequences of a run that follow each other in the table become one span."""
    goes_on = (np.diff(spans["run"]) == 0) & (np.diff(spans["first_row"]) == spans["n_rows"][:-1])
    firsts = np.flatnonzero(np.concatenate([[True], ~goes_on])[: len(spans)])
    merged = pick(spans, firsts)
    merged["n_rows"] = np.add.reduceat(spans["n_rows"], firsts) if len(firsts) else 0
    return merged


def _layout(structure: Structure, table: Table, plan: Plan, n_sums: int) -> np.ndarray:
    outline, trials = structure.outline, table.first_trials
    return by_value(
        Layout,
        *(table.values.shape[1], plan.n_rows, outline.n_all, outline.n_dims),
        *(structure.size, n_sums, structure.n_prepared),
        *(trials, table.n_trials > 1, trials + table.n_trials, table.n_offsets > 1),
        *(trials + table.n_trials + table.n_offsets, table.n_noise, structure.first_distance),
    )


def _zero(array: Array) -> None:
    array.data.memset_async(0, array.nbytes)


def expect(
    structure: Structure, table: Table, plan: Plan, points: Array, mode: int, depth: int
) -> tuple[Array, Array]:
    kernels, n_sums = kernels_for(structure, table.is_incomplete, depth), 1
    if depth > Depth.VALUE:
        n_sums = structure.n_sums
    layout, n_runs = _layout(structure, table, plan, n_sums), len(plan.ends)
    work = cupy.empty((structure.n_work_columns, plan.n_rows))
    prepared = cupy.empty((len(points), structure.n_prepared))

    def arguments(parts: Parts, term: Term) -> tuple[Any, ...]:
        """PASS_PARAMETERS."""
        arrays = table.values, table.weights, points, prepared, work, parts.spans
        return *arrays, len(parts.spans), layout, by_value(Term, *term)

    for own, term in kernels.preparing:
        count, last = len(points) * term.n_units, (layout, by_value(Term, *term))
        if term.form == Form.FORMULA:
            launch(own, count, points, prepared, len(points), *last)
        else:
            own(count, WARP_SIZE * (1 + (term.width >= WARP_SIZE)), points, prepared, *last)
    for own, term in kernels.weighing:
        launch(own, plan.n_rows, *arguments(plan.rows, term))
    if mode != Mode.DENSITIES and plan.segments:
        _smooth(
            kernels.classing(),
            structure,
            plan.segments,
            work,
            arguments(plan.segments, structure.gate),
        )
    elif mode != Mode.DENSITIES:
        launch(
            kernels.classing()[0],
            plan.n_rows,
            *arguments(plan.rows, structure.gate),
            table.labels,
            mode,
        )
    if depth == Depth.NONE:
        return work, None

    partials = cupy.empty((plan.rows.size, n_sums))
    if depth == Depth.GRADIENT:
        _zero(partials)
    for own, term, warps_a_part, warps in kernels.adding:
        n_threads = plan.rows.size * warps_a_part * WARP_SIZE
        launch(
            own,
            n_threads,
            *arguments(plan.rows, term),
            partials,
            plan.rows.size,
            threads=warps * WARP_SIZE,
        )
    if plan.most_parts == plan.least_parts == 1:
        return work, partials
    sums = cupy.empty((n_runs, n_sums))
    lanes = WARP_SIZE if plan.most_parts > _PARTS_FOR_A_THREAD else 1
    launch(kernel("merge", lanes), sums.size * lanes, partials, plan.ends, sums, n_runs, n_sums)
    return work, sums


def _smooth(
    kernels: tuple[Kernel, ...],
    structure: Structure,
    segments: Parts,
    work: Array,
    arguments: tuple[Any, ...],
) -> None:
    (transfer, join, smooth), n, (spans, count) = kernels, structure.outline.n_all, segments
    _zero(work[0])
    _zero(work[1 + n])
    borders = cupy.empty((count, 2, n))
    if count > len(spans):
        transfers = cupy.empty((count, n, n))
        launch(
            transfer, count * threads_a_transfer(n), *arguments, transfers, count, threads=WARP_SIZE
        )
        launch(
            join,
            2 * len(spans) * lanes_a_join(n),
            spans,
            len(spans),
            transfers,
            borders,
            threads=WARP_SIZE,
        )
    launch(smooth, count, *arguments, borders, count, threads=WARP_SIZE)
