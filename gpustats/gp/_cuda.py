"""The primitives of `gp`: one fused kernel, or our covariances around cuSOLVER's factorisation."""

import functools
from typing import Any

import cupy
import cupyx
import numpy as np

from gpustats._core import pieces
from gpustats._core.arrays import Array
from gpustats._core.device import current_card
from gpustats._core.launch import (
    WARP_SIZE,
    KernelFile,
    ceil_div,
    round_up,
    step,
    with_step,
)
from gpustats._core.pieces import Piece
from gpustats.gp._records import JITTER_STEPS, Problem, Solution, jitter_at

_ON_CHIP = KernelFile("gp/on_chip.cu")
_COVARIANCE = KernelFile("gp/covariance.cu")
_SUMMARISE = KernelFile("gp/summarise.cu")
_POSTERIOR = KernelFile("gp/posterior.cu")

# The fused kernel keeps a row of the matrix in a thread's registers: at most this many points.
_CAPACITIES = {4: (16, 32, 48, 64, 96, 128), 8: (16, 32, 48, 64, 96)}
_THREADS = 256


@functools.lru_cache(maxsize=256)
def _chip_plan(n_points: int, n_dims: int, itemsize: int, budget: int) -> tuple[int, int] | None:
    """The capacity in points and the shared memory of the fused kernel, if a GP fits on chip."""
    for capacity in _CAPACITIES[itemsize]:
        if n_points <= capacity:
            panel = 8 if capacity <= 64 else 16  # kPanel
            panels = ceil_div(n_points, panel)
            columns = panel**2 * panels * (panels + 1) // 2
            shared_bytes = (columns + n_dims * capacity) * itemsize
            return (capacity, shared_bytes) if shared_bytes <= budget else None
    return None


def _plan(n_points: int, n_dims: int, dtype: np.dtype, solver: str) -> tuple[int, int] | None:
    if n_points == 0:  # The fused kernel gives the prior; cuSOLVER would have nothing to factor.
        return _CAPACITIES[dtype.itemsize][0], 0
    if solver == "cusolver":
        return None
    return _chip_plan(n_points, n_dims, dtype.itemsize, current_card().shared_budget)


def scratch_bytes(n_points: int, n_dims: int, dtype: np.dtype, solver: str) -> int:
    # The matrix, and the two copies that cupy.linalg.cholesky makes.
    return 0 if _plan(n_points, n_dims, dtype, solver) else 3 * n_points**2 * dtype.itemsize


def solve(piece: Piece, problem: Problem, attempts: int, solver: str) -> Solution:
    x, x_new = problem.x, problem.x_new
    summary = cupy.ndarray((piece.count, 2), np.float64)
    if x_new is None:
        solution = Solution(None, None, summary)
    else:
        shape = piece.count, x_new.shape[1]
        solution = Solution(cupy.ndarray(shape, x.dtype), cupy.ndarray(shape, x.dtype), summary)
    plan = _plan(x.shape[1], x.shape[2], x.dtype, solver)
    if plan:
        _solve_on_chip(piece, problem, solution, attempts, *plan)
    elif piece.count:
        _solve_with_cusolver(piece, problem, solution, attempts)
    return solution


def _training_arguments(problem: Problem) -> tuple[Any, ...]:
    """The fields of Training in gp/problem.cuh, with which every kernel's arguments start."""
    x, y, (prior,), _, point_noise = problem
    return x, step(x), y, step(y), prior, step(prior), *with_step(point_noise), *x.shape[1:]


def _solve_on_chip(
    piece: Piece, problem: Problem, out: Solution, attempts: int, capacity: int, shared_bytes: int
) -> None:
    n_new = 0 if problem.x_new is None else problem.x_new.shape[1]
    threads, dtype = round_up(capacity, WARP_SIZE), problem.x.dtype
    # If the GPs are too few to fill the card, several blocks factor each and share its new points.
    spare = ceil_div(16 * current_card().multiprocessors, max(piece.count, 1))
    blocks = max(min(ceil_div(n_new, threads), spare), 1)
    _ON_CHIP("on_chip", dtype, capacity)(
        piece.count * blocks,
        threads,
        *(*_training_arguments(problem), *with_step(problem.x_new), n_new, *out),
        *(blocks, attempts, *JITTER_STEPS[dtype], piece.flag),
        shared_bytes=shared_bytes,
    )


def _solve_with_cusolver(piece: Piece, problem: Problem, out: Solution, attempts: int) -> None:
    count, n_points, dtype = piece.count, problem.x.shape[1], problem.x.dtype
    training = _training_arguments(problem)
    factors, whitened_y = _factor_and_whiten(piece, problem, out.summary, attempts)
    if problem.x_new is None:
        return
    n_new = problem.x_new.shape[1]
    at_once = pieces.GPU_PIECE_BYTES // (count * n_points * dtype.itemsize)
    for span in pieces.spans(n_new, at_once) if n_new else ():
        size, where = span.stop - span.start, (*with_step(problem.x_new), n_new, span.start)
        cross = cupy.ndarray((count, size, n_points), dtype)
        _COVARIANCE("cross_covariance", dtype)(
            ceil_div(cross.size, _THREADS), _THREADS, *training, *where, size, count, cross
        )
        _POSTERIOR("posterior", dtype)(
            ceil_div(count * size * WARP_SIZE, _THREADS),
            _THREADS,
            *(
                *training,
                *where,
                size,
                count,
                _whiten(factors, cross),
                whitened_y,
                *out,
                piece.flag,
            ),
        )


def _factor_and_whiten(
    piece: Piece, problem: Problem, summary: Array, attempts: int
) -> tuple[Array, Array]:
    """The factors and the whitened y. Fills in the summary."""
    count, n_points, dtype = piece.count, problem.x.shape[1], problem.x.dtype
    training = _training_arguments(problem)
    jitter = np.zeros(count)
    attempt = 0
    while True:
        attempt += 1
        on_device = cupy.asarray(jitter) if attempt > 1 else None
        matrices = cupy.ndarray((count, n_points, n_points), dtype)
        targets = cupy.ndarray((count, 1, n_points), dtype)
        _COVARIANCE("training_covariance", dtype)(
            ceil_div(matrices.size, _THREADS),
            _THREADS,
            *(*training, on_device, count, matrices, targets),
        )
        # A member that fails must not fail the batch, whatever the caller's errstate.
        with cupyx.errstate(linalg="ignore"):
            factors = cupy.linalg.cholesky(matrices if count > 1 else matrices[0])
        del matrices
        whitened_y = _whiten(factors, targets)
        _SUMMARISE("summarise", dtype)(
            count, _THREADS, *training, on_device, factors, whitened_y, summary, piece.flag
        )
        if attempt == attempts or not (failed := np.isnan(summary.get()[:, 0])).any():
            return factors, whitened_y
        jitter[failed] = jitter_at(attempt, dtype)
        del factors


def _whiten(factors: Array, rows: Array) -> Array:
    """L^-1 applied to each of the (count, M, N) rows. These layouts make CuPy copy nothing."""
    from cupyx.scipy.linalg import solve_triangular  # Slow to import, and few calls need it.

    if factors.ndim == 2:
        solved = solve_triangular(factors.T, rows[0].T, trans="T", overwrite_b=True)[None]
    else:
        solved = solve_triangular(factors, rows.swapaxes(1, 2), lower=True, overwrite_b=True)
    return cupy.ascontiguousarray(solved.swapaxes(1, 2))
