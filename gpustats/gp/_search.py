"""Maximising many marginal likelihoods at once, written once for both back ends.

A run is one start of one owner of hyperparameters. Each round evaluates every run at its trial
point, and advances its L-BFGS; the host sees only which runs have stopped.
"""

from collections.abc import Callable, Iterator

import numpy as np

from gpustats._fitting import racing
from gpustats._fitting.stopping import Stop
from gpustats._fitting.surface import Ascent
from gpustats._runtime.arrays import Array, to_host
from gpustats._runtime.call import Call
from gpustats._runtime.progress import Progress
from gpustats._runtime.tables import pick
from gpustats.gp import _dense
from gpustats.gp._plans import Plan
from gpustats.gp._records import MEMORY, SCALE, Problem, Rule, Scalars, Search, Vectors
from gpustats.gp._reference.lbfgs import decode

# Stopped runs stay in a fused kernel's launch until this share of it is left, which saves planning.
_WORTH_KEEPING = 0.6
_FIRST_HISTORY = 64  # steps; it doubles when it is full
_LAP = 8  # rounds between looks at a race


class Objective:
    """The marginal likelihoods of some owners, `copies` of each, under rows of priors."""

    def __init__(
        self,
        call: Call,
        problem: Problem,
        solver: str,
        tasks: np.ndarray,
        n_owners: int,
        copies: int,
    ) -> None:
        self._call, self._problem, self._solver = call, problem, solver
        self._per_run, n_runs = len(tasks) // n_owners, n_owners * copies
        sources = np.arange(len(tasks)).reshape(n_owners, 1, -1).repeat(copies, axis=1)
        tasks = pick(tasks, sources.ravel())
        tasks["index"] = np.arange(len(tasks))
        tasks["prior"] = tasks["index"] // self._per_run
        self.n_points = tasks["n_points"].reshape(n_runs, -1).sum(axis=1) * problem.n_targets
        self.summary = call.blank((len(tasks), 2))
        self._rows = call.blank((len(tasks), problem.priors.shape[1]))
        self._use(tasks)

    def _use(self, tasks: np.ndarray) -> None:
        self._plan = Plan(tasks)
        self._groups = self._plan.groups(self._call, self._problem, self._solver, gradient=True)

    def narrow(self, running: np.ndarray) -> None:
        tasks = self._plan.tasks
        left = np.count_nonzero(running) * self._per_run / len(tasks)
        if left < (_WORTH_KEEPING if self._groups[-1].capacity and self._call.on_gpu else 1):
            self._use(pick(tasks, np.flatnonzero(running[tasks["prior"]])))

    def values(self, priors: np.ndarray) -> np.ndarray:
        problem = self._problem._replace(priors=self._call.send(priors))
        on_gpu = self._call.on_gpu
        for group in self._groups if on_gpu else self._plan.groups(self._call, problem, "auto"):
            if group.capacity:  # A kernel for the value alone would be another to compile.
                _dense.differentiate(self._call, problem, group, self.summary, self._rows)
            else:
                _dense.evaluate(self._call, problem, group, self.summary)
        return self._call.fetch(self.summary)[:, 0].reshape(len(priors), -1).sum(axis=1)

    def with_gradients(self, priors: Array) -> Array:
        problem = self._problem._replace(priors=priors)
        for group in self._groups:
            _dense.differentiate(self._call, problem, group, self.summary, self._rows)
        return self._call.backend.totals(self._rows, self._per_run)


class InSlices:
    """The `Objective` of one owner, as the sum of those of its slices."""

    def __init__(self, each: Callable[[], Iterator[Objective]], n_points: np.ndarray) -> None:
        self._each, self.n_points, self.summary = each, n_points, np.empty((0, 2))

    def narrow(self, running: np.ndarray) -> None:
        """Every run is evaluated, since the slices are uploaded all the same."""

    def values(self, priors: np.ndarray) -> np.ndarray:
        found = [(part.values(priors), to_host(part.summary)) for part in self._each()]
        self.summary = np.concatenate([summary for _, summary in found])
        return np.sum([values for values, _ in found], axis=0)

    def with_gradients(self, priors: Array) -> Array:
        return sum(part.with_gradients(priors) for part in self._each())


def maximise(
    call: Call,
    objective: Objective | InSlices,
    starts: np.ndarray,
    bounds: np.ndarray,
    free: np.ndarray,
    rule: Rule,
    bar: Progress,
    n_rivals: int = 1,
) -> tuple[Ascent, np.ndarray]:
    """`starts`, both `bounds` and the points reached are rows of priors; `free` is that of Search.

    Each `n_rivals` runs race, and one that has no hope is dropped, with a value of NaN. The second
    result is like `bounds`, and has the nats that a factor of e past each would gain.
    """
    (places, powers), scale, count = free.T, starts[:, SCALE, None], len(starts)
    point, *ends = (
        np.where(powers == 0, rows[:, places] * scale, powers * np.log(rows[:, places]))
        for rows in (starts, *bounds)
    )
    vectors = call.xp.zeros((count, len(Vectors) + 2 * MEMORY, len(free)))
    known = point, point, np.minimum(*ends), np.maximum(*ends)
    vectors[:, : len(known)] = call.send(np.stack(known, axis=1))
    scalars, stops = np.zeros((count, len(Scalars))), np.zeros(count, np.uint8)
    scalars[:, Scalars.LOSS], scalars[:, Scalars.N_POINTS] = np.nan, objective.n_points
    sent = [call.send(array) for array in (scalars, stops, starts.copy(), free)]
    search = Search._make([vectors, *sent, call.blank((_FIRST_HISTORY, count))])
    rounds, earlier, dropped = 0, np.full(count, -np.inf), np.zeros(count, bool)
    with bar.until_interrupted():
        while (running := (stops := call.fetch(search.stops)) == Stop.RUNNING).any():
            if rounds == len(search.history):
                halves = [search.history, call.blank(search.history.shape)]
                search = search._replace(history=call.xp.concatenate(halves))
            if n_rivals > 1 and rounds and rounds % _LAP == 0:
                values = -call.fetch(search.scalars)[:, Scalars.LOSS]
                lost = racing.hopeless(*(a.reshape(-1, n_rivals) for a in (values, earlier)))
                lost, earlier = lost.ravel() & running, values
                if lost.any():
                    dropped, running = dropped | lost, running & ~lost
                    stops = np.where(lost, Stop.FAILED, stops).astype(np.uint8)
                    search = search._replace(stops=call.send(stops))
                if not running.any():
                    break
            objective.narrow(running)
            call.backend.advance(search, objective.with_gradients(search.priors), rule)
            bar.advance()
            rounds += 1
    stops, scalars = call.fetch(search.stops), call.fetch(search.scalars)
    point, lower, upper, slope = call.fetch(
        call.put(vectors[:, Vectors.POINT : Vectors.DIRECTION])
    ).swapaxes(0, 1)
    priors, pressure = starts.copy(), np.zeros(bounds.shape)
    priors[:, places] = decode(point, powers, scale)
    below, above = slope * (point <= lower), -slope * (point >= upper)
    pressure[:, :, places] = np.where(powers < 0, [above, below], [below, above])
    stops = np.where(stops == Stop.RUNNING, Stop.INTERRUPTED, stops)
    n_iter = scalars[:, Scalars.N_ITER].astype(np.int64)
    history = call.fetch(search.history[: 1 + int(n_iter.max())]).T
    values = np.where(dropped, np.nan, -scalars[:, Scalars.LOSS])
    return Ascent(priors, values, n_iter, stops, history), pressure
