"""Climbing from some starts to each member's maximum.

A round measures the curvature, by differences of the gradient, and then runs L-BFGS in coordinates
that make it the identity. So units do not matter, and the first steps are Newton's. The next
round's curvature says whether that was a maximum, and the last one gives the standard errors.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpustats._fitting import lbfgs
from gpustats._fitting.stopping import FINE_GAIN, Stop
from gpustats._fitting.surface import Ascent
from gpustats._runtime import executor, pieces, ties
from gpustats._runtime.arrays import Array
from gpustats._runtime.executor import Cost
from gpustats._runtime.progress import Progress
from gpustats._statespace._backend import Call
from gpustats._statespace.records import Total
from gpustats.kalman._surface import Surface, Whitened

_NUDGE = 1e-3  # of a standard error
_LEAST_CURVATURE = 1e-2  # So a round stretches no direction more than ten times.
_STEPS_A_ROUND, _MOST_ROUNDS, _MOST_ATTEMPTS, _MOST_RESIZINGS = 60, 40, 10, 6
_GOAL, _NEAR = 1e-6, 1e-2  # nats that Newton's step would gain: when to stop, and when to give up
_RESOLUTION = 1e-13  # of a log-likelihood, for each observation


class _Probe(NamedTuple):
    value: np.ndarray
    n_observations: np.ndarray
    slope: np.ndarray  # along each eigenvector
    values: np.ndarray  # the information's eigenvalues, least first
    vectors: np.ndarray

    @property
    def stretch(self) -> np.ndarray:
        return np.maximum(abs(self.values), _LEAST_CURVATURE) ** -0.5

    @property
    def whitener(self) -> np.ndarray:
        return self.vectors * self.stretch[:, None]

    @property
    def colourer(self) -> np.ndarray:
        """The whitener's inverse."""
        return self.vectors.mT / self.stretch[..., None]

    def at(self, runs: np.ndarray) -> "_Probe":
        return _Probe._make(array[runs] for array in self)


class Outcome(NamedTuple):
    ascent: Ascent
    n_observations: np.ndarray
    basis: np.ndarray  # of the start that won
    information: np.ndarray  # in its coordinates


def search(
    surface: Surface,
    owners: np.ndarray,
    starts: np.ndarray,
    basis: np.ndarray,
    max_iter: int,
    bar: Progress,
) -> Outcome:
    """`starts` is (members, rivals, K), and `basis` (members, rivals, K, F) spans about a standard
    error of each free number."""
    n_rivals, (size, n_free) = starts.shape[1], basis.shape[2:]
    runs, count = owners.repeat(n_rivals), len(owners) * n_rivals
    starts, basis = starts.reshape(count, size), basis.reshape(count, size, n_free)
    probe = _probe(surface, runs, starts, basis)
    axes = basis @ probe.whitener
    found = _ascend(surface, runs, starts, axes, probe, max_iter, bar, n_rivals)
    winners = ties.first_best(np.nan_to_num(found.value, nan=-np.inf).reshape(-1, n_rivals))
    best = winners + n_rivals * np.arange(len(owners))
    found, probe, axes = found.at(best), probe.at(best), axes[best]
    turn = probe.colourer  # from the coordinates of the basis to those of the axes
    outcome = Outcome(found, probe.n_observations, basis[best], np.full(turn.shape, np.nan))
    found.stop[...] = np.where(np.isfinite(found.value), Stop.RUNNING, Stop.FAILED)
    is_stuck = np.zeros(len(owners), bool)
    with bar.until_interrupted():
        for _ in range(_MOST_ROUNDS):
            if bar.interrupted or not len(own := np.flatnonzero(found.stop == Stop.RUNNING)):
                break
            probe = _probe(surface, owners[own], found.points[own], axes[own])
            back = probe.vectors.mT @ turn[own]
            outcome.information[own] = back.mT * probe.values[:, None] @ back
            found.stop[own], kicks = _verdict(probe, is_stuck[own], found.n_iter[own] >= max_iter)
            goes_on = found.stop[own] == Stop.RUNNING
            if not goes_on.any():
                break
            own, probe = own[goes_on], probe.at(goes_on)
            axes[own], turn[own] = axes[own] @ probe.whitener, probe.colourer @ turn[own]
            origins = found.points[own] + axes[own, :, 0] * kicks[goes_on, None]
            left = max_iter - int(found.n_iter[own].min())
            more = _ascend(surface, owners[own], origins, axes[own], probe, left, bar)
            gains = more.value - found.value[own]
            is_stuck[own] = ~(gains > FINE_GAIN)
            more.stop[...] = Stop.RUNNING
            found = found.continued(own[gains > 0], more.at(gains > 0))
    found.stop[found.stop == Stop.RUNNING] = Stop.INTERRUPTED if bar.interrupted else Stop.STALLED
    return outcome._replace(ascent=found)


def search_in_unknown_units(
    surface: Surface,
    owners: np.ndarray,
    starts: np.ndarray,
    basis_at: Callable[[np.ndarray, np.ndarray], np.ndarray],
    unknown: list[int],
    max_iter: int,
    bar: Progress,
) -> Outcome:
    """`search`, where the sizes of some columns of `basis_at(owners, points)` are only guesses.

    Along a column that is far too short, any point looks like a maximum. So the columns are
    measured before a search, and again where it ends, until a further search gains nothing.
    """

    def attempt(members: np.ndarray, points: np.ndarray, left: int) -> Outcome:
        basis = basis_at(members, points)
        runs, flat = members.repeat(points.shape[1]), points.reshape(-1, points.shape[2])
        basis = _resized(surface, runs, flat, basis.reshape(-1, *basis.shape[2:]), unknown)
        return search(surface, members, points, basis.reshape(*points.shape, -1), left, bar)

    outcome, own = attempt(owners, starts, max_iter), np.arange(len(owners))
    with bar.until_interrupted():
        for _ in range(_MOST_ATTEMPTS):
            found = outcome.ascent
            own = own[np.isin(found.stop[own], (Stop.CONVERGED, Stop.STALLED))]
            if bar.interrupted or not len(own):
                break
            left = max(max_iter - int(found.n_iter[own].min()), 0)
            more = attempt(owners[own], found.points[own, None], left)
            gains = more.ascent.value - found.value[own]
            outcome.basis[own], outcome.information[own] = more.basis, more.information
            outcome = outcome._replace(ascent=found.continued(own, more.ascent))
            own = own[gains > _NEAR]
        else:
            outcome.ascent.stop[own] = Stop.STALLED
    return outcome


def _resized(
    surface: Surface, owners: np.ndarray, points: np.ndarray, basis: np.ndarray, columns: list[int]
) -> np.ndarray:
    """With each of those columns so long that the curvature along it is about 1."""
    basis = basis.copy()
    surface.look_at(owners)
    gradient = surface.on_host(points, True)[:, Total.END :]
    for j in columns:
        is_off = np.isfinite(gradient).all(axis=1)
        for _ in range(_MOST_RESIZINGS):
            nudged = surface.on_host(points + _NUDGE * basis[..., j], True)[:, Total.END :]
            curvature = abs(np.vecdot(gradient - nudged, basis[..., j])) / _NUDGE
            factors = np.nan_to_num(curvature**-0.5, nan=0).clip(1e-3, 1e3)
            basis[is_off, :, j] *= factors[is_off, None]
            if not (is_off := is_off & (abs(np.log10(factors)) > 1)).any():
                break
    return basis


def _verdict(probe: _Probe, is_stuck: np.ndarray, is_late: np.ndarray) -> tuple[np.ndarray, ...]:
    """Why each run stops, if it does, and how far to kick it off a saddle."""
    left = ((probe.slope * probe.stretch) ** 2).sum(axis=1) / 2
    is_saddle = (probe.values[:, :1] < -_LEAST_CURVATURE).any(axis=1) & (left < _NEAR)
    reasons = np.select(
        [(left < _GOAL) & ~is_saddle, is_stuck & (left < _NEAR), is_late, is_stuck],
        [Stop.CONVERGED, Stop.CONVERGED, Stop.MAX_ITER, Stop.STALLED],
        Stop.RUNNING,
    )
    return reasons, is_saddle * np.copysign(0.5, probe.slope[:, :1].sum(axis=1))


def _probe(surface: Surface, owners: np.ndarray, points: np.ndarray, basis: np.ndarray) -> _Probe:
    surface.look_at(owners)
    call, n_free = surface.call, basis.shape[2]
    points, basis = call.send(points), call.send(basis)
    found, bends = (
        surface.totals(points, True),
        call.xp.empty((len(points), n_free, points.shape[1])),
    )
    gradient = found[:, Total.END :]
    for j in range(n_free):
        nudged = surface.totals(call.put(points + _NUDGE * basis[..., j]), True)
        bends[:, j] = gradient - nudged[:, Total.END :]
    half = call.xp.matmul(bends, basis) * (0.5 / _NUDGE)
    information = half + half.swapaxes(1, 2)
    information = call.xp.where(
        call.xp.isfinite(information), information, call.send(np.eye(n_free))
    )
    values, vectors = _decomposed(call, information)
    slope = call.xp.matmul(call.xp.matmul(gradient[:, None], basis), vectors)[:, 0]
    found, *others = (
        np.array(call.fetch(call.put(own))) for own in (found, slope, values, vectors)
    )
    return _Probe(found[:, Total.VALUE], found[:, Total.COUNT], *others)


def _decomposed(call: Call, matrices: Array) -> tuple[Array, Array]:
    """`eigh` in pieces, since cuSOLVER's workspace is large even for the smallest matrices."""
    cost = Cost(2**13 + 32 * matrices.shape[1] ** 2)
    spans = executor.cut(call, len(matrices), cost)
    return pieces.concatenate([tuple(call.xp.linalg.eigh(matrices[span])) for span in spans])


def _ascend(
    surface: Surface,
    owners: np.ndarray,
    origins: np.ndarray,
    basis: np.ndarray,
    probe: _Probe,
    max_iter: int,
    bar: Progress,
    n_rivals: int = 1,
) -> Ascent:
    count, n_free = len(owners), basis.shape[2]
    if not n_free or not max_iter:
        none = np.zeros(count, np.int64)
        return Ascent(origins, probe.value, none, none.copy(), probe.value[:, None].copy())
    rows = np.broadcast_to(np.eye(1 + n_free)[0], (count, 1 + n_free)).copy()
    bounds = np.broadcast_to(np.reshape([-np.inf, np.inf], (2, 1, 1)), (2, *rows.shape))
    free = np.stack([1 + np.arange(n_free), np.zeros(n_free, np.int64)], axis=1)
    rule = lbfgs.StoppingRule(min(max_iter, _STEPS_A_ROUND), 1e-4, _RESOLUTION, FINE_GAIN)
    objective = Whitened(surface, owners, origins, basis, probe.n_observations)
    found = lbfgs.maximise(surface.call, objective, rows, bounds, free, rule, bar, n_rivals)[0]
    return found._replace(points=origins + np.vecdot(basis, found.points[:, None, 1:]))
