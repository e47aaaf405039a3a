"""Maximising many likelihoods at once, written once for both back ends.

Each round evaluates every run at its trial point and advances its L-BFGS. The host sees only which
runs have stopped.
"""

from typing import Protocol

import numpy as np

from gpustats._fitting import racing
from gpustats._fitting.lbfgs import _reference
from gpustats._fitting.lbfgs._records import MEMORY, SCALARS, SCALE, Search, StoppingRule, Vectors
from gpustats._fitting.lbfgs._reference import decode
from gpustats._fitting.stopping import Stop
from gpustats._fitting.surface import Ascent
from gpustats._runtime.arrays import Array
from gpustats._runtime.call import Backends, Call
from gpustats._runtime.progress import Progress

_FIRST_HISTORY = 64  # steps; it doubles when it is full
_LAP = 8  # rounds between looks at a race


class Objective(Protocol):
    """What a family gives the search."""

    n_points: np.ndarray  # for each run, by which its rounding error is judged

    def narrow(self, running: np.ndarray) -> None:
        """Hears which runs are left. The others need not be evaluated again."""

    def with_gradients(self, rows: Array, /) -> Array:
        """Each run's value and gradient, on the back end."""


class _Backend(Protocol):
    def advance(self, search: Search, found: Array, rule: StoppingRule) -> None: ...


_BACKENDS = Backends[_Backend](_reference)


def _field(scalars: np.ndarray, name: str) -> np.ndarray:
    return scalars.view(SCALARS)[name][:, 0]


def _encoded(values: np.ndarray, powers: np.ndarray, scale: np.ndarray) -> np.ndarray:
    found, is_logged = values * scale, powers != 0
    found[:, is_logged] = powers[is_logged] * np.log(values[:, is_logged])
    return found


def maximise(
    call: Call,
    objective: Objective,
    starts: np.ndarray,
    bounds: np.ndarray,
    free: np.ndarray,
    rule: StoppingRule,
    bar: Progress,
    n_rivals: int = 1,
) -> tuple[Ascent, np.ndarray]:
    """`starts`, both `bounds` and the points reached are rows, and `free` is that of `Search`.

    Each `n_rivals` runs race, and one that has no hope is dropped, with a value of NaN. The second
    result is like `bounds`, and has the nats that a factor of e past each would gain.
    """
    (places, powers), scale, count = free.T, starts[:, SCALE, None], len(starts)
    point, *ends = (
        _encoded(rows.take(places, axis=1), powers, scale) for rows in (starts, *bounds)
    )
    vectors = call.xp.zeros((count, len(Vectors) + 2 * MEMORY, len(free)))
    known = point, point, np.minimum(*ends), np.maximum(*ends)
    vectors[:, : len(known)] = call.send(np.stack(known, axis=1))
    advance = _BACKENDS.of(call).advance
    scalars, stops = np.zeros((count, SCALARS.itemsize // 8)), np.zeros(count, np.uint8)
    _field(scalars, "loss")[...], _field(scalars, "n_points")[...] = np.nan, objective.n_points
    sent = [call.send(array) for array in (scalars, stops, starts.copy(), free)]
    search = Search._make([vectors, *sent, call.blank((_FIRST_HISTORY, count))])
    rounds, earlier, dropped = 0, np.full(count, -np.inf), np.zeros(count, bool)
    with bar.until_interrupted():
        while (running := (stops := call.fetch(search.stops)) == Stop.RUNNING).any():
            if rounds == len(search.history):
                halves = [search.history, call.blank(search.history.shape)]
                search = search._replace(history=call.xp.concatenate(halves))
            if n_rivals > 1 and rounds and rounds % _LAP == 0:
                values = -_field(call.fetch(search.scalars), "loss")
                lost = racing.hopeless(*(a.reshape(-1, n_rivals) for a in (values, earlier)))
                lost, earlier = lost.ravel() & running, values
                if lost.any():
                    dropped, running = dropped | lost, running & ~lost
                    stops = np.where(lost, Stop.FAILED, stops).astype(np.uint8)
                    search = search._replace(stops=call.send(stops))
                if not running.any():
                    break
            objective.narrow(running)
            advance(search, objective.with_gradients(search.rows), rule)
            bar.advance()
            rounds += 1
    stops, scalars = call.fetch(search.stops), call.fetch(search.scalars)
    point, lower, upper, slope = call.fetch(
        call.put(vectors[:, Vectors.POINT : Vectors.DIRECTION])
    ).swapaxes(0, 1)
    points, pressure = starts.copy(), np.zeros(bounds.shape)
    points[:, places] = decode(point, powers, scale)
    if ((point <= lower) | (point >= upper)).any():
        below, above = slope * (point <= lower), -slope * (point >= upper)
        pressure[:, :, places] = np.where(powers < 0, [above, below], [below, above])
    stops = np.where(stops == Stop.RUNNING, Stop.INTERRUPTED, stops)
    n_iter = _field(scalars, "n_iter").astype(np.int64)
    history = call.fetch(search.history[: 1 + int(n_iter.max())]).T
    values = np.where(dropped, np.nan, -_field(scalars, "loss"))
    return Ascent(points, values, n_iter, stops, history), pressure
