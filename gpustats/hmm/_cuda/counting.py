"""The E-step: a row of expected counts for each bundle of tasks, summed in order for each model."""

import math

import cupy
import numpy as np

from gpustats._runtime import memory
from gpustats._runtime.arrays import Array, upload
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import ceil_div
from gpustats.hmm._cuda import kernels
from gpustats.hmm._cuda.kernels import THREADS
from gpustats.hmm._cuda.recursions import Counting, smooth
from gpustats.hmm._cuda.tables import tables_of
from gpustats.hmm._records import Counts, Job, PiecePlan, run_lengths, runs_of, tree_of

_TASK_OVERHEAD = 8  # in steps
_FAN_IN = 128  # rows that one thread adds up


def count(
    job: Job,
    plan: PiecePlan,
    entries: Array,
    exits: Array | None,
    totals: Array,
    ends: Array | None,
    n_matrices: int,
    table: Array | None = None,
) -> Array:
    tables, width = tables_of(job), Counts.width(job.model, n_matrices)
    bundles, levels = _bundles(plan, width)
    rows = cupy.zeros((len(bundles), width), np.float64)
    counting = Counting(bundles, rows, n_matrices)
    table = cupy.ndarray((plan.n_rows, tables.n_states), job.dtype) if table is None else table
    redone = smooth(job, plan, entries, exits, totals, ends, table, counting)

    n_entries = job.model.emission._n_entries
    kernel, shared_bytes = kernels.tally(tables, n_entries)
    kernel(
        ceil_div(len(bundles) * tables.n_states, THREADS),
        THREADS,
        *(plan.table, bundles, len(bundles), tables.sizes, totals, table, rows, width, n_entries),
        *(redone, job.observations, *tables.careful_emission[1:]),
        math.prod(job.observations.shape[1:]),
        shared_bytes=shared_bytes,
    )
    for runs in levels:
        sums = cupy.ndarray((len(runs), width), np.float64)
        blocks = ceil_div(sums.size, THREADS)
        kernels.SUM_RUNS("sum_runs")(blocks, THREADS, runs, len(runs), rows, sums, width)
        rows = sums
    return rows


def _bundles(plan: PiecePlan, width: int) -> tuple[Array, list[Array]]:
    """Enough to fill the card, if their rows fit; and the runs by which those are summed."""
    wanted = min(512 * current_card().multiprocessors, len(plan.tasks))
    most = memory.how_many(wanted, 8 * width, parts=8)
    key = "bundles", most
    if key not in plan.kept:
        models, costs = plan.tasks["model"], plan.tasks["n_steps"] + _TASK_OVERHEAD
        starts = np.ones(len(models), bool)
        if len(models) > most:
            share = (costs.cumsum() - costs) // ceil_div(int(costs.sum()), most)
            starts[1:] = (np.diff(share) != 0) | (np.diff(models) != 0)
        first = np.flatnonzero(starts)
        per_model = run_lengths(models[first])
        levels = tree_of(per_model, _FAN_IN) if per_model.max() > 1 else []
        bundles = runs_of(np.diff(first, append=len(models)))
        plan.kept[key] = upload(bundles), [upload(runs) for runs in levels]
    return plan.kept[key]
