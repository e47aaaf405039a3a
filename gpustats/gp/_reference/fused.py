"""The likelihoods and gradients of small GPs, a few at a time while they are in the cache."""

from collections.abc import Iterator

import numpy as np

from gpustats._runtime.tables import pick
from gpustats.gp._correlation import Pairs
from gpustats.gp._records import NOISE, Group, Problem, jitter_at
from gpustats.gp._reference import algebra
from gpustats.gp._reference.covariances import evaluate
from gpustats.gp._reference.matrices import Training, diagonal_view

_LARGEST = 128  # Beyond this, evaluating half of a matrix twice costs less than all of it once.
_ENTRIES_AT_ONCE = 2**16


def capacities(problem: Problem, gradient: bool) -> tuple[int, ...]:
    """The sizes of the fused kernels that can take this problem."""
    return (_LARGEST,) if gradient and problem.n_targets == 1 else ()


def sweep(problem: Problem, group: Group, summary: np.ndarray, gradients: np.ndarray) -> None:
    """Writes the summary, and the tasks' rows of values and gradients."""
    tasks = group.tasks
    for attempt in range(problem.attempts):
        jitter = jitter_at(attempt, problem.dtype)
        for block, size in _blocks(tasks):
            rows = _differentiate(problem, Training(problem, block, size), jitter)
            index = block["index"]
            gradients[index], summary[index, 0], summary[index, 1] = rows, rows[:, 0], jitter
        failed = np.isnan(summary[tasks["index"], 0])
        if not failed.any():
            break
        tasks = pick(tasks, np.flatnonzero(failed))


def _blocks(tasks: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """Some of the tasks, which are in order of size, and the largest of their sizes."""
    stop = len(tasks)
    while stop:
        size = max(int(tasks["n_points"][stop - 1]), 1)
        start = max(stop - _ENTRIES_AT_ONCE // size**2, 0)
        yield tasks[start:stop], size
        stop = start


def _differentiate(problem: Problem, data: Training, jitter: float) -> np.ndarray:
    count, size = data.seen.shape
    pairs = Pairs(data.x, data.x, np.eye(size, dtype=bool))
    found = evaluate(problem.structure, data.priors, pairs, for_gradient=True)
    matrices = np.multiply(found.value, data.scale[..., None] ** 2, np.empty((count, size, size)))
    unseen = None if data.seen.all() else np.nonzero(~data.seen)
    if unseen:
        matrices[unseen] = matrices.mT[unseen] = 0
    diagonals = data.diagonals(diagonal_view(matrices) * (1 + jitter))
    diagonal_view(matrices)[...] = diagonals

    factors = algebra.factor(matrices)
    whitened = algebra.whiten(factors, data.targets)
    values = data.log_likelihoods(problem, factors, diagonals, whitened)
    alphas, inverses = algebra.unwhiten(factors, whitened), algebra.invert(factors)

    # An inverse's lower triangle, with half of its diagonal, stands for half of all its entries.
    diagonal_view(inverses)[...] *= 0.5
    weights = alphas.mT * (0.5 * alphas)
    weights -= inverses
    if unseen:
        diagonal_view(weights)[unseen] = 0
    sums = np.zeros(data.priors.shape)
    sums[:, NOISE] = diagonal_view(weights).sum(axis=1)
    if jitter:
        diagonal_view(weights)[...] *= 1 + jitter
    found.add_gradient(weights, sums)
    return data.finish(sums, alphas, values)
