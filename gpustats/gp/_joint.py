"""The posterior covariance of a set of new points, and samples from it."""

import math
from collections.abc import Iterator

import numpy as np

from gpustats._runtime import executor, pieces
from gpustats._runtime.arrays import FLOAT64, Array, Shape, namespace, to_host
from gpustats._runtime.errors import NumericalError, warn
from gpustats._runtime.executor import Cost
from gpustats._runtime.launch import round_up
from gpustats.gp import _plans
from gpustats.gp._backend import Call
from gpustats.gp._conditioned import Conditioned
from gpustats.gp._data import Queries
from gpustats.gp._records import JITTER_ATTEMPTS, SCALE, jitter_at

_LEAST_SAMPLES = 256  # Fewer at a time would spend their time on reading the factor.


def _matrices(
    call: Call, state: Conditioned, queries: Queries, n_samples: int = 0
) -> Iterator[tuple[np.ndarray, Array, Array, np.ndarray]]:
    """For some of the sets of new points at a time: their numbers, by task and then by copy; the
    lower triangles of their padded and scaled covariances; the prior's diagonals; and the targets'
    unit, which is NaN for a task that failed."""
    backend, copies = call.backend, queries.copies
    problem, blocks = state.ask(call, queries)
    prior = problem._replace(x=problem.x_new, y=None, point_noise=None)
    units = 1 / call.fetch(problem.priors)[state.tasks["prior"], SCALE]
    units += 0 * call.fetch(state.summary)[:, 0]
    for group, factors, _ in blocks:
        if not group.most_new:
            continue
        width = _plans.padded(call, group.most_new // copies)
        row_bytes = width * factors.dtype.itemsize
        n_bytes = row_bytes * (group.size + 4 * width)
        _plans.require_memory(
            call, n_bytes, f"The covariance of {group.most_new // copies:,} new points"
        )
        n_bytes += row_bytes * 3 * n_samples * problem.n_targets
        capacity = max(executor.capacity(call, len(factors) * copies, Cost(n_bytes)), 1)
        for span, some in pieces.boxes((len(factors), copies), capacity):
            sets = group.tasks[span].repeat(some.stop - some.start)
            copy = np.tile(np.arange(some.start, some.stop), span.stop - span.start)
            sets["n_new"] //= copies
            sets["first_new"] += copy * sets["n_new"]
            rows, _ = backend.cross(
                problem, _plans.group_of(call, sets, group.size), slice(0, width)
            )
            own = factors[span]
            rows = backend.whiten(own, rows.reshape(len(own), -1, group.size)).reshape(rows.shape)
            sets["first_point"], sets["n_points"] = sets["first_new"], sets["n_new"]
            matrices, diagonals, _ = backend.training(prior, _plans.group_of(call, sets), None)
            matrices = matrices - backend.products(rows, rows)
            yield sets["index"] * copies + copy, matrices, diagonals, units[sets["index"]]


def host_normals(
    call: Call, functions: np.ndarray, samples: slice, size: int, key: np.uint64
) -> np.ndarray:
    """(functions, samples, size). The primitive draws four at a time."""
    draws = call.backend.normals(call.send(functions), samples, round_up(size, 4), FLOAT64, key)
    return to_host(draws)[..., :size]


def _diagonals(matrices: Array) -> Array:
    return matrices.reshape(len(matrices), -1)[:, :: matrices.shape[1] + 1]


def _result(call: Call, shape: Shape, dtype: np.dtype) -> Array:
    """On the host, if it is to go there and the card has no room to rearrange it."""
    streamed = executor.slice_bytes(call, 3 * math.prod(shape) * dtype.itemsize)
    return (np if streamed else call.xp).ndarray(shape, dtype)


def covariances(call: Call, state: Conditioned, queries: Queries, noise: np.ndarray) -> Array:
    """(members, copies, M, M, outputs). `noise` (members,) is added to the diagonals."""
    xp, (n_outputs, n_targets), n_new = call.xp, state.sizes, queries.shape[-1]
    shape = len(noise), n_outputs // n_targets, queries.copies, n_new, n_new
    out = _result(call, (np.prod(shape[:3], dtype=int), n_new, n_new), state.problem.dtype)
    lower = call.send(np.tri(n_new, dtype=bool))
    for sets, matrices, _, units in _matrices(call, state, queries):
        matrices = matrices * call.send(units[:, None, None] ** 2)
        diagonals, added = _diagonals(matrices), noise[sets // (shape[1] * shape[2]), None]
        diagonals[...] = xp.where(diagonals < 0, 0, diagonals) + call.send(added)
        matrices = matrices[:, :n_new, :n_new].astype(out.dtype, copy=False)
        executor.store(out, sets, xp.where(lower, matrices, matrices.swapaxes(1, 2)))
    out = out.reshape(shape).transpose(0, 2, 3, 4, 1)
    xp = namespace(out)
    return xp.ascontiguousarray(xp.broadcast_to(out, (*out.shape[:-1], n_outputs)))


def deviations(
    call: Call, state: Conditioned, queries: Queries, n_samples: int, key: np.uint64
) -> Array:
    """Draws less their mean: (n_samples, all new points, outputs)."""
    (n_outputs, n_targets), copies = state.sizes, queries.copies
    fields = _plans.new_points(queries.extent, state.batch, *state.sizes)
    n_rows = int(fields[:: n_outputs // n_targets, 1].sum())
    out = _result(call, (n_rows * n_outputs, n_samples), state.problem.dtype)
    most, targets = 0.0, np.arange(n_targets)
    for sets, matrices, diagonals, units in _matrices(call, state, queries, n_samples):
        factors, jitter = _roots(call, matrices, diagonals, np.isnan(units), state.problem.dtype)
        most, width, (task, copy) = max(most, jitter), factors.shape[1], np.divmod(sets, copies)
        functions = ((task * n_targets)[:, None] + targets) * copies + copy[:, None]
        counts = fields[task, 1] // copies
        own, point = np.nonzero(np.arange(width) < counts[:, None])
        first = fields[task[own], 2] + n_outputs * (copy[own] * counts[own] + point)
        numbers, units = call.send(functions.ravel()), call.put(units[:, None, None], factors.dtype)
        cost = Cost(3 * functions.size * width * factors.dtype.itemsize)
        for samples in executor.cut(call, n_samples, cost, _LEAST_SAMPLES):
            draws = call.backend.normals(numbers, samples, width, factors.dtype, key)
            draws = call.backend.products(draws.reshape(len(sets), -1, width), factors) * units
            draws = draws.reshape(len(sets), n_targets, -1, width).transpose(0, 3, 1, 2)[own, point]
            executor.store(
                out, (first[:, None] + targets, samples), draws.astype(out.dtype, copy=False)
            )
    if most > jitter_at(1, state.problem.dtype):
        warn(
            f"Rounding left a posterior covariance indefinite in {state.problem.dtype}, so the "
            f"samples have white noise of up to {most:.0e} times the prior variance. Raise noise."
        )
    return out.reshape(n_rows, n_outputs, n_samples).transpose(2, 0, 1)


def _roots(
    call: Call, matrices: Array, diagonals: Array, failed: np.ndarray, dtype: np.dtype
) -> tuple[Array, float]:
    """Factors, and the most jitter in any. Such matrices are seldom of full rank, so all get some.
    A point with no prior variance gets a trace."""
    factors, left = call.xp.zeros(matrices.shape, matrices.dtype), np.flatnonzero(~failed)
    jitter = 0.0
    for attempt in range(1, JITTER_ATTEMPTS + 1):
        if not len(left):
            break
        jitter, trial = jitter_at(attempt, dtype), matrices[left]
        _diagonals(trial)[...] += jitter * diagonals[left] + 1e-30
        factors[left] = found = call.backend.factor(trial)
        left = left[~(call.fetch(call.put(_diagonals(found))) > 0).all(axis=1)]
    if len(left):
        raise NumericalError(f"A posterior covariance cannot be factored in {dtype}. Raise noise.")
    return factors, jitter
