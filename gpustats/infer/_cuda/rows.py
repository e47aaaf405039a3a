"""Stages over rows, and how many threads share a member's."""

from typing import NamedTuple

import cupy
import numpy as np

from gpustats._runtime.arrays import FLOAT64, Array, to_host, upload
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import WARP_SIZE, KernelFile, ceil_div, step
from gpustats._runtime.records import by_value
from gpustats._runtime.totals import sum_partials
from gpustats.infer._cuda.source import stage_source
from gpustats.infer._records import MEMBERS, MOST_NARROW, Rows, Stage

SUM_ROWS, MAP_ROWS = KernelFile("infer/sum_rows.cu"), KernelFile("infer/map_rows.cu")

THREADS = 128
# A thread takes a member of up to so many rows. Beyond, a warp's members overflow the L1 cache.
_MOST_FOR_A_THREAD = 128
_MOST_FOR_A_LONE_WARP = 4096  # rows, which take about as long as the launches that would share them
_LEAST_PART = 256  # rows
# A launch takes a few tenths of a second over so many operations: an H100's, and one thread's.
_OPERATIONS, _OPERATIONS_IN_TURN, _OPERATIONS_A_STEP = 5e11, 2e7, 1000


class Plan(NamedTuple):
    """It follows from the whole batch, so a member's result is the same in any piece."""

    lanes: int
    n_parts: int  # If there are several, each pass over the rows is a launch.

    @classmethod
    def of(
        cls, rows: Rows, stage: Stage, each: int, patience: int = 1, share_rows: bool = False
    ) -> "Plan":
        """For so many evaluations of each member at once. The `patience` is how many times a
        launch's cost it would take to share out a pass. If a warp's threads would `share_rows`, as
        those of a matrix's columns do, their members may be of any length."""
        count, processors = rows.n_peers * each, current_card().multiprocessors
        is_small = rows.longest <= _MOST_FOR_A_THREAD and len(stage.free) <= MOST_NARROW
        if is_small and count >= processors * max(THREADS, 2 * rows.longest):
            return cls(1, 1)
        if share_rows and count >= processors * THREADS:
            return cls(1, 1)
        if rows.longest <= patience * _MOST_FOR_A_LONE_WARP or count >= 8 * processors:
            return cls(WARP_SIZE, 1)
        return cls(WARP_SIZE, min(ceil_div(64 * processors, count), rows.longest // _LEAST_PART))

    def blocks(self, count: int) -> int:
        return ceil_div(count * self.lanes, THREADS)

    def passes_a_launch(self, rows: Rows, stage: Stage, count: int) -> int:
        in_turn = (
            ceil_div(rows.longest, self.lanes * self.n_parts) * stage.size + _OPERATIONS_A_STEP
        )
        in_all = max(in_turn * self.lanes * self.n_parts * count, 1)
        card = current_card()
        most = card.scaled(_OPERATIONS, FLOAT64) // in_all
        return max(min(most, card.scaled_in_turn(_OPERATIONS_IN_TURN, FLOAT64) // in_turn), 1)


class Members(NamedTuple):
    """A kernel's argument, and the table that it points to."""

    argument: np.ndarray
    sources: Array

    @classmethod
    def of(cls, rows: Rows) -> "Members":
        def source(own: Array | None) -> tuple[int, ...]:
            if own is None:
                return 0, 0, 0
            return own.data.ptr, step(own) * own.shape[1] * own.shape[2], own.shape[2]

        sources = upload(np.array([source(own) for own in rows.arrays], np.int64))
        table, spans, values, numbers = (
            0 if own is None else own.data.ptr
            for own in (sources, rows.spans, rows.values, rows.numbers)
        )
        values_step = step(rows.values) * rows.values.shape[1]
        fields = table, spans, values, values_step, numbers, rows.first, rows.longest
        return cls(by_value(MEMBERS, *fields), sources)


def sum_rows(
    stage: Stage,
    rows: Rows,
    points: Array | None = None,
    owners: Array | None = None,
    n_directions: int = 1,
    flag: int | None = None,
) -> Array:
    plan = Plan.of(rows, stage, n_directions, 1, n_directions > MOST_NARROW)
    return summed(stage, Members.of(rows), plan, points, owners, rows.count, n_directions, flag)


def summed(
    stage: Stage,
    members: Members,
    plan: Plan,
    points: Array | None,
    owners: Array | None,
    n_members: int,
    n_directions: int = 1,
    flag: int | None = None,
) -> Array:
    count = n_members if owners is None else len(owners)
    parts = cupy.ndarray((count * n_directions, plan.n_parts, stage.width), FLOAT64)
    SUM_ROWS.followed_by(stage_source(stage))("sum_rows", "Compiled", plan.lanes)(
        plan.blocks(count * n_directions * plan.n_parts),
        THREADS,
        *(members.argument, points, owners, parts, count, n_directions, plan.n_parts, flag),
    )
    return sum_partials(parts).reshape(count, n_directions, stage.width)


def map_rows(stage: Stage, rows: Rows, key: np.uint64) -> Array:
    total = rows.count * rows.longest if rows.spans is None else int(to_host(rows.spans[-1]).sum())
    out, members = cupy.ndarray((total, stage.width), FLOAT64), Members.of(rows)
    MAP_ROWS.followed_by(stage_source(stage))("map_rows", "Compiled")(
        ceil_div(rows.count * rows.longest, THREADS),
        THREADS,
        members.argument,
        out,
        rows.count,
        key,
    )
    return out
