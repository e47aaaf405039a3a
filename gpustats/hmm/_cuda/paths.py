"""Paths, from the last step back."""

import cupy
import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.launch import ceil_div
from gpustats.hmm._cuda import kernels
from gpustats.hmm._cuda.kernels import THREADS
from gpustats.hmm._cuda.tables import tables_of
from gpustats.hmm._records import Job, PiecePlan


def path_table(job: Job, plan: PiecePlan) -> Array:
    return cupy.ndarray((plan.n_rows, job.model.n_states), job.dtype)


def trace(
    job: Job,
    plan: PiecePlan,
    rule: int,
    table: Array,
    messages: Array | None,
    paths: Array,
    draws: range,
    key: np.uint64,
) -> None:
    _launch(
        job,
        plan,
        rule,
        table,
        (messages, None, paths, paths.shape[1]),
        len(draws),
        draws.start,
        key,
    )


def map_back(
    job: Job, plan: PiecePlan, rule: int, table: Array, draw: int, key: np.uint64
) -> Array:
    n_states = job.model.n_states
    maps = cupy.ndarray((len(plan.tasks), n_states, n_states), np.float64)
    _launch(job, plan, rule, table, (None, maps, None, 0), n_states, draw, key)
    return maps


def _launch(
    job: Job,
    plan: PiecePlan,
    rule: int,
    table: Array,
    results: tuple,
    n_chains: int,
    first_draw: int,
    key: np.uint64,
) -> None:
    tables, count = tables_of(job), len(plan.tasks)
    kernel, thread_group = kernels.trace(tables, rule)
    kernel(
        ceil_div(count * n_chains * thread_group, THREADS),
        THREADS,
        *(plan.table, count, tables.sizes, table, tables.transitions(True, transposed=True)),
        *(*results, n_chains, first_draw, key),
    )
