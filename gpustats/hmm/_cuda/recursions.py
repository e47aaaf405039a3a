"""The forward and backward recursions: a fast kernel, then one in logs for what it gave up on."""

from typing import NamedTuple

import cupy
import numpy as np

from gpustats._runtime import memory
from gpustats._runtime.arrays import Array
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import Workspace, ceil_div
from gpustats.hmm._cuda import kernels
from gpustats.hmm._cuda.kernels import BACKWARD_THREADS, THREADS
from gpustats.hmm._cuda.tables import Tables
from gpustats.hmm._cuda.weighing import Reader, reader_of
from gpustats.hmm._records import Job, Keep, PathRule, PiecePlan


class Counting(NamedTuple):
    """Where transitions are counted: a row for each bundle, a run of one model's tasks."""

    bundles: Array
    rows: Array
    n_matrices: int


def forward(
    job: Job,
    plan: PiecePlan,
    rule: int,
    keep: int,
    entries: Array | None,
    totals: Array,
    ends: Array | None,
    table: Array | None,
) -> None:
    """Without `entries`, each task has a recursion from each state."""
    reader = reader_of(job)
    tables = reader.tables
    kernel, thread_group, block_bytes = kernels.forward_in_logs(tables, reader, rule, keep)
    tried = _fast_forward(reader, plan, rule, keep, entries, totals, ends, table)
    blocks = ceil_div(
        len(plan.tasks) * (tables.n_states if entries is None else 1) * thread_group, THREADS
    )
    workspace = Workspace.allocate(blocks, block_bytes)
    kernel(
        blocks,
        THREADS,
        *(reader.tasks(plan), len(plan.tasks), int(entries is None), tables.sizes, reader.rows),
        *(tables.log_transitions, entries, totals, ends, table, *reader.careful[1:]),
        *(*tables.sources, int(not tried), *workspace, job.flag),
        shared_bytes=workspace.shared_bytes,
    )


def transfer(job: Job, plan: PiecePlan, rule: int) -> Array:
    count, n_states = len(plan.tasks), job.model.n_states
    matrices = cupy.ndarray((count, n_states, n_states), np.float64)
    totals = cupy.ndarray(count * n_states, np.float64)
    forward(job, plan, rule, Keep.NOTHING, None, totals, matrices, None)
    return matrices


def _fast_forward(
    reader: Reader, plan: PiecePlan, rule: int, keep: int, entries: Array | None, *results: Array
) -> bool:
    """Whether there is a fast kernel for the job. `results` are the totals, ends and table."""
    tables = reader.tables
    if kernels.in_registers(tables):
        kernel, threads, emission = kernels.forward_in_registers(
            tables, reader, rule, keep, entries is None
        )
        kernel(
            ceil_div(len(plan.tasks) * threads, THREADS),
            THREADS,
            *(reader.tasks(plan), len(plan.tasks), int(entries is None), tables.sizes, reader.rows),
            *(tables.log_transitions, entries, *results, *emission[1:]),
            tables.transitions(rule == PathRule.BEST),
        )
        return True
    if kernels.in_block(tables, rule):
        kernel, threads = kernels.best_in_block(tables, reader, keep)
        kernel(
            len(plan.tasks),
            threads,
            *(reader.tasks(plan), tables.sizes, reader.rows, tables.log_transitions),
            *(entries, *results, *reader.careful[1:]),
        )
        return True
    if not kernels.in_tiles(tables, rule):
        return False
    tiling = kernels.tiling(tables, plan)
    kernel, emission = kernels.forward_in_tiles(tables, reader, tiling, keep)
    workspace = Workspace.allocate(len(tiling.tiles), tiling.block_bytes)
    kernel(
        *tiling.shape,
        *(reader.tasks(plan), tiling.tiles, tables.sizes, reader.rows, entries, *results),
        *(*emission[1:], tables.transitions(False, tiling.tensor_cores, tiling.width), *workspace),
        shared_bytes=workspace.shared_bytes,
    )
    return True


def smooth(
    job: Job,
    plan: PiecePlan,
    entries: Array,
    exits: Array | None,
    totals: Array,
    ends: Array | None,
    table: Array,
    counting: Counting | None = None,
) -> Array | None:
    """If it has tallied the emissions too, it writes only each task's first row of the table, and
    returns marks on the tasks that it left out."""
    reader = reader_of(job)
    tables = reader.tables
    bundles, rows, n_matrices = counting or (None, None, 0)
    n_bundles = len(plan.tasks if bundles is None else bundles)
    counts = (rows, rows.shape[1]) if rows is not None and n_matrices else (None, 0)
    shared = reader.tasks(plan), bundles, n_bundles, tables.sizes, totals, exits, table, *counts
    by_step = tables.varies and n_matrices > 0  # Only the kernel in logs counts those.
    spare = n_matrices > 0 and kernels.in_tiles(tables, PathRule.SUM)
    filtered = cupy.ndarray(table.shape, table.dtype) if spare else table
    tried = not by_step and _fast_forward(
        reader, plan, PathRule.SUM, Keep.PROBABILITIES, entries, totals, ends, filtered
    )
    redone = None
    if tried and kernels.in_registers(tables):
        kernel, lanes, shared_bytes = kernels.backward_in_registers(job, n_matrices > 0)
        redone = cupy.ndarray(len(totals), np.uint8) if shared_bytes else None
        kernel(
            ceil_div(n_bundles * lanes, BACKWARD_THREADS),
            BACKWARD_THREADS,
            *(*shared, tables.transitions(False), job.observations if shared_bytes else None),
            shared_bytes=shared_bytes,
        )
    elif tried:
        _backward_in_tiles(
            tables, plan, totals, exits, filtered, table, counting if spare else None
        )

    kernel, thread_group, block_bytes = kernels.smooth_in_logs(tables, reader)
    longest = plan.longest
    wanted = min(n_bundles, 1024 * current_card().multiprocessors // thread_group)
    n_thread_groups = memory.how_many(wanted, 8 * tables.n_states * longest, parts=2)
    blocks = ceil_div(n_thread_groups * thread_group, THREADS)
    workspace = Workspace.allocate(blocks, block_bytes)
    kernel(
        blocks,
        THREADS,
        *(*shared, int(by_step), redone, reader.rows, tables.log_transitions, entries, ends),
        *(*reader.careful[1:], *tables.sources, *tables.targets, int(not tried)),
        *(
            cupy.ndarray((n_thread_groups, longest, tables.n_states), np.float64),
            n_thread_groups,
            longest,
        ),
        *(*workspace, job.flag),
        shared_bytes=workspace.shared_bytes,
    )
    return redone


def _backward_in_tiles(
    tables: Tables,
    plan: PiecePlan,
    totals: Array,
    exits: Array | None,
    filtered: Array,
    smoothed: Array,
    counting: Counting | None,
) -> None:
    tiling, n_states = kernels.tiling(tables, plan), tables.n_states
    ratios = None if counting is None else cupy.ndarray(smoothed.shape, smoothed.dtype)
    workspace = Workspace.allocate(len(tiling.tiles), tiling.block_bytes)
    kernels.backward_in_tiles(tables, tiling)(
        *tiling.shape,
        *(plan.table, tiling.tiles, n_states, totals, exits, filtered, smoothed, ratios),
        *(
            tables.transitions(False, back != tiling.tensor_cores, tiling.width)
            for back in (False, True)
        ),
        *workspace,
        shared_bytes=workspace.shared_bytes,
    )
    if counting is not None:
        kernels.COUNT_TRANSITIONS("count_transitions", tables.dtype)(
            len(counting.bundles) * ceil_div(n_states, 64) ** 2,
            256,
            *(plan.table, counting.bundles, n_states, totals, filtered, ratios),
            *(tables.log_transitions, counting.rows, counting.rows.shape[1]),
        )
