"""A group of GPs through their matrices, written once for both back ends."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from gpustats._runtime import executor
from gpustats._runtime.arrays import Array
from gpustats._runtime.executor import Cost
from gpustats._runtime.tables import pick
from gpustats.gp._backend import BACKENDS, Call, GPUBackend
from gpustats.gp._plans import group_of
from gpustats.gp._records import (
    MOST_PRODUCTS,
    NO_SCREENING,
    Factored,
    Group,
    Moments,
    Problem,
    Screening,
    jitter_at,
)

_GPU = cast(GPUBackend, BACKENDS.cuda)
_LEAST_ROWS = 256  # Fewer new points at a time would spend their time on reading the factor.
_ENTRY_PRODUCTS = 4096  # An entry of a covariance matrix costs no more than these.


def factor(call: Call, problem: Problem, group: Group, summary: Array) -> Factored:
    """Writes the tasks' rows of the summary: the log marginal likelihood, and the jitter."""
    if group.capacity:
        return _GPU.on_chip(problem, group, summary, None, keep=True)
    return mend(call, problem, _attempt(call, problem, group, None, summary), summary)


def _attempt(
    call: Call, problem: Problem, group: Group, jitters: Array | None, summary: Array
) -> Factored:
    matrices, diagonals, targets = call.backend.training(problem, group, jitters)
    factors = call.backend.factor(matrices, not problem.by_cusolver)
    del matrices
    whitened = call.backend.whiten(factors, targets)
    call.backend.summarise(problem, group, jitters, factors, diagonals, whitened, summary)
    return Factored(group, factors, whitened)


def mend(call: Call, problem: Problem, found: Factored, summary: Array) -> Factored:
    """Factors again, with ever more jitter, the tasks that have failed."""
    group = found.group
    for attempt in range(1, problem.attempts):
        failed = np.flatnonzero(np.isnan(call.fetch(summary)[group.tasks["index"], 0]))
        if not len(failed):
            break
        jitters = call.send(np.full(len(failed), jitter_at(attempt, problem.dtype)))
        again = _attempt(
            call, problem, group_of(call, pick(group.tasks, failed), group.size), jitters, summary
        )
        if len(failed) == len(group.tasks):
            found = again._replace(group=group)
        else:
            found.factors[failed], found.whitened[failed] = again[1:]
    return found


def evaluate(
    call: Call,
    problem: Problem,
    group: Group,
    summary: Array,
    out: Moments | None = None,
    screening: Screening = NO_SCREENING,
) -> None:
    """Writes the summary, and any predictions. A group on chip also does any screening."""
    if group.capacity:
        _GPU.on_chip(problem, group, summary, out, False, screening)
        return
    found = factor(call, problem, group, summary)
    if out is not None:
        predict(call, problem, found, summary, out)


def differentiate(
    call: Call, problem: Problem, group: Group, summary: Array, gradients: Array
) -> None:
    """Writes the summary, and the tasks' rows of values and gradients."""
    backend = call.backend
    if group.capacity:
        return backend.sweep(problem, group, summary, gradients)
    _, factors, whitened = factor(call, problem, group, summary)
    found = backend.contract(
        problem, group, summary, backend.invert(factors), backend.unwhiten(factors, whitened)
    )
    gradients[call.send(group.tasks["index"])] = found


def _spans(call: Call, found: Factored, copies: int, solves: bool = True) -> Iterator[slice]:
    count, size, _ = found.factors.shape
    dtype, n_new = found.factors.dtype, found.group.most_new
    products = count * size * (size if solves else min(size, _ENTRY_PRODUCTS))
    cost = Cost(copies * count * size * dtype.itemsize, MOST_PRODUCTS // products, dtype)
    spans = executor.cut(call, n_new, cost, min(_LEAST_ROWS, size))
    return executor.paced(call, spans if n_new else ())


def predict(call: Call, problem: Problem, found: Factored, summary: Array, out: Moments) -> None:
    backend, (group, factors, whitened) = call.backend, found
    for span in _spans(call, found, 1):
        rows, variances = backend.cross(problem, group, span)
        rows = backend.whiten(factors, rows)
        backend.posterior(problem, group, span, summary, rows, variances, whitened, rows, out)


def predict_mean(
    call: Call, problem: Problem, found: Factored, alphas: Array, summary: Array, mean: Array
) -> None:
    backend, group = call.backend, found.group
    for span in _spans(call, found, 1, solves=False):
        cross = backend.cross(problem, group, span)
        backend.posterior(problem, group, span, summary, *cross, alphas, None, Moments(mean, None))


def predict_slopes(
    call: Call, problem: Problem, found: Factored, alphas: Array, summary: Array, out: Moments
) -> None:
    """`out` has a leading axis for the columns."""
    backend, (group, factors, _) = call.backend, found
    for span in _spans(call, found, 3):
        solved = backend.whiten(factors, backend.cross(problem, group, span)[0])
        solved = backend.unwhiten(factors, solved)
        for column, own in enumerate(zip(*out, strict=True)):
            slopes = backend.cross(problem, group, span, column)
            backend.posterior(
                problem, group, span, summary, *slopes, alphas, solved, Moments(*own), slopes=True
            )
