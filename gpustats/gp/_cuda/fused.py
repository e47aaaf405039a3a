"""Whole GPs on chip."""

import functools

import cupy
import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import (
    WARP_SIZE,
    Kernel,
    KernelFile,
    ceil_div,
    round_up,
    wait,
)
from gpustats._runtime.records import by_value
from gpustats.gp._cuda.expressions import arguments, kernel
from gpustats.gp._records import (
    JITTER,
    JITTER_STEPS,
    MOST_PRODUCTS,
    MOST_SWEPT,
    NO_SCREENING,
    POINTS_SCREENED,
    Factored,
    Group,
    Moments,
    Problem,
    Screening,
    products,
)

_ON_CHIP = KernelFile("gp/on_chip.cu")
_SCREEN = KernelFile("gp/screen.cu")
_SWEEP = KernelFile("gp/sweep.cu")

# on_chip keeps a row of the matrix in a thread's registers, by item size, and sweep a share of it.
_ROWS = {4: (16, 32, 48, 64, 96, 128), 8: (16, 32, 48, 64, 96)}
_SHARES = 32, 48, 64, 96, 128, 192, MOST_SWEPT
_MOST_COLUMNS = 64


def _shared_bytes(capacity: int, n_points: int, point_bytes: int, itemsize: int) -> int:
    panel = 8 if capacity <= 64 else 16  # kPanel
    panels = ceil_div(n_points, panel)
    return capacity * point_bytes + panel**2 * panels * (panels + 1) // 2 * itemsize


@functools.lru_cache(maxsize=256)
def _rows_within(budget: int, point_bytes: int, itemsize: int) -> tuple[int, ...]:
    return tuple(c for c in _ROWS[itemsize] if _shared_bytes(c, c, point_bytes, itemsize) <= budget)


def capacities(problem: Problem, gradient: bool) -> tuple[int, ...]:
    n_dims, itemsize = problem.x.shape[-1], problem.dtype.itemsize
    if problem.n_targets > 1 or max(n_dims, problem.priors.shape[1] - 8) > _MOST_COLUMNS:
        return ()
    if gradient:
        return _SHARES
    return _rows_within(current_card().shared_budget, n_dims * problem.x.dtype.itemsize, itemsize)


def kernel_for(problem: Problem, capacity: int, gradient: bool) -> Kernel:
    if gradient:
        return kernel(_SWEEP, "sweep", problem, capacity)
    return kernel(_ON_CHIP, "on_chip", problem, capacity)


@functools.cache
def _jitter(attempts: int, dtype: np.dtype) -> np.ndarray:
    return by_value(JITTER, attempts, *JITTER_STEPS[dtype])


@functools.lru_cache(maxsize=256)
def _shape(
    count: int, capacity: int, most_new: int, multiprocessors: int, *sizes: int
) -> tuple[int, int, int]:
    """The blocks of one task of `on_chip`, their threads and their shared bytes."""
    threads = round_up(capacity, WARP_SIZE)
    # If the GPs are too few to fill the card, several blocks factor each and share its new points.
    blocks = min(ceil_div(most_new, threads), ceil_div(16 * multiprocessors, count))
    return max(blocks, 1), threads, _shared_bytes(capacity, *sizes)


@functools.lru_cache(maxsize=64)
def _screening(wanted: Screening, n_dims: int) -> tuple[int, np.ndarray]:
    """Its blocks, and the kernel's argument."""
    blocks = wanted.n_members * wanted.n_outputs + n_dims * (wanted.n_points > 0)
    return blocks, by_value(Screening, *wanted)


def on_chip(
    problem: Problem,
    group: Group,
    summary: Array,
    out: Moments | None,
    keep: bool,
    screening: Screening = NO_SCREENING,
) -> Factored:
    """Writes the summary and any predictions. The factors are None unless they are to be kept."""
    count, size, dtype, x = len(group.tasks), group.size, problem.dtype, problem.x
    factors = cupy.ndarray((count, size, size), dtype) if keep else None
    whitened = cupy.ndarray((count, 1, size), dtype) if keep else None
    blocks, threads, shared_bytes = _shape(
        *(count, group.capacity, group.most_new, current_card().multiprocessors),
        *(group.longest, x.shape[-1] * x.dtype.itemsize, dtype.itemsize),
    )
    first_blocks, screened = _screening(screening, x.shape[-1])
    kernel_for(problem, group.capacity, False)(
        first_blocks + count * blocks,
        threads,
        *(*arguments(problem, group.table), problem.x_new, *(out or (None, None))),
        *(factors, whitened, summary, size, blocks, _jitter(problem.attempts, dtype), screened),
        shared_bytes=shared_bytes,
    )
    _pace(group, dtype)
    return Factored(group, factors, whitened)


def sweep(problem: Problem, group: Group, summary: Array, gradients: Array) -> None:
    kernel_for(problem, group.capacity, True)(
        len(group.tasks),
        2 * group.capacity,
        *arguments(problem, group.table),
        *(summary, gradients, _jitter(problem.attempts, problem.dtype)),
    )
    _pace(group, problem.dtype)


def screen(problem: Problem, wanted: Screening) -> None:
    x, n_dims = problem.x, problem.x.shape[-1]
    blocks, screened = _screening(wanted, n_dims)
    if blocks:
        _SCREEN("screen", x.dtype)(
            blocks, POINTS_SCREENED, x, problem.y, n_dims, screened, problem.flag
        )


def _pace(group: Group, dtype: np.dtype) -> None:
    work = len(group.tasks) * products(group.size, group.most_new)
    if work > current_card().scaled(MOST_PRODUCTS // 4, dtype):
        wait()
