"""The primitives that read the data, for matrices in global memory."""

import cupy
import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import WARP_SIZE, KernelFile, ceil_div
from gpustats._runtime.totals import sum_partials
from gpustats.gp._cuda.expressions import MOST_HYPERPARAMETERS, arguments, kernel
from gpustats.gp._records import HYPERPARAMETERS, Group, Moments, Problem

_MATRICES = KernelFile("gp/matrices.cu")
_SUMMARISE = KernelFile("gp/summarise.cu")
_POSTERIOR = KernelFile("gp/posterior.cu")
_CONTRACT = KernelFile("gp/contract.cu")

_MOST_WARPS = 8


def prepare(problem: Problem, gradient: bool) -> None:
    if gradient and problem.priors.shape[1] - HYPERPARAMETERS > MOST_HYPERPARAMETERS:
        raise ValueError(
            f"On a GPU, a gradient is taken by at most {MOST_HYPERPARAMETERS} hyperparameters."
        )
    (
        kernel(_MATRICES, "training_matrices", problem),
        _SUMMARISE("summarise", problem.x.dtype, problem.dtype),
    )
    if gradient:
        kernel(_CONTRACT, "contract", problem)
    if problem.x_new is not None:
        kernel(_MATRICES, "cross_matrices", problem, False), _POSTERIOR("posterior", problem.dtype)


def _blocks(warps: int) -> tuple[int, int]:
    """The blocks and threads for a task of that many warps."""
    return ceil_div(warps, _MOST_WARPS), WARP_SIZE * min(warps, _MOST_WARPS)


def training(
    problem: Problem, group: Group, jitters: Array | None, whole: bool = True
) -> tuple[Array | None, Array, Array]:
    count, size, dtype = len(group.tasks), group.size, problem.dtype
    n_targets = 0 if problem.y is None else problem.n_targets
    found = (
        cupy.ndarray((count, size, size), dtype) if whole else None,
        cupy.ndarray((count, size), dtype),
        cupy.ndarray((count, n_targets, size), dtype),
    )
    blocks, threads = _blocks((size // WARP_SIZE) ** 2)
    kernel(_MATRICES, "training_matrices", problem)(
        count * blocks,
        threads,
        *(*arguments(problem, group.table), jitters, *found, size, n_targets, blocks),
    )
    return found


def cross(
    problem: Problem, group: Group, span: slice, column: int | None = None
) -> tuple[Array, Array]:
    count, size, n_rows = len(group.tasks), group.size, span.stop - span.start
    found = (
        cupy.ndarray((count, n_rows, size), problem.dtype),
        cupy.ndarray((count, n_rows), problem.dtype),
    )
    blocks, threads = _blocks(size // WARP_SIZE * ceil_div(n_rows, WARP_SIZE))
    kernel(_MATRICES, "cross_matrices", problem, column is not None)(
        count * blocks,
        threads,
        *(*arguments(problem, group.table), problem.x_new, *found),
        *(size, span.start, n_rows, column or 0, blocks),
    )
    return found


def _sizes(problem: Problem, group: Group) -> tuple[int, ...]:
    return problem.priors.shape[1], problem.n_outputs, problem.n_targets, group.size


def summarise(
    problem: Problem,
    group: Group,
    jitters: Array | None,
    factors: Array,
    diagonals: Array,
    whitened: Array,
    summary: Array,
) -> None:
    _SUMMARISE("summarise", problem.x.dtype, problem.dtype)(
        len(group.tasks),
        min(group.size, 512),
        *(problem.y, problem.priors, group.table, jitters, factors, diagonals, whitened, summary),
        *(*_sizes(problem, group), problem.flag),
    )


def posterior(
    problem: Problem,
    group: Group,
    span: slice,
    summary: Array,
    rows: Array,
    variances: Array,
    weights: Array,
    others: Array | None,
    out: Moments,
    slopes: bool = False,
) -> None:
    blocks, threads = _blocks(rows.shape[1])
    _POSTERIOR("posterior", problem.dtype)(
        len(rows) * blocks,
        threads,
        *(problem.priors, group.table, summary, rows, variances, weights, others, *out),
        *(*_sizes(problem, group), span.start, rows.shape[1], int(slopes), blocks),
    )


def contract(
    problem: Problem, group: Group, summary: Array, inverses: Array, alphas: Array
) -> Array:
    count, side = len(group.tasks), group.size // WARP_SIZE
    blocks, threads = _blocks(side * (side + 1) // 2)
    blocks = min(blocks, ceil_div(32 * current_card().multiprocessors, count))
    width = problem.priors.shape[1]
    partials = cupy.ndarray((count, blocks, width), np.float64)
    kernel(_CONTRACT, "contract", problem)(
        count * blocks,
        threads,
        *(*arguments(problem, group.table), summary, inverses, alphas, partials),
        *(group.size, problem.n_targets, blocks),
    )
    return sum_partials(partials)
