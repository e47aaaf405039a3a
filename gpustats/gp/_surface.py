"""The marginal likelihoods that a fit maximises, as L-BFGS takes them.

A run is one start of one owner of hyperparameters.
"""

from collections.abc import Callable, Iterator

import numpy as np

from gpustats._runtime.arrays import Array, to_host
from gpustats._runtime.tables import pick
from gpustats._runtime.totals import totals
from gpustats.gp._backend import Call
from gpustats.gp._plans import SortedTasks
from gpustats.gp._records import Problem
from gpustats.gp._solvers import DenseSolver, Solver

# Stopped runs stay in a fused kernel's launch until this share of it is left, which saves planning.
_WORTH_KEEPING, _WORTH_KEEPING_IN_SERIES = 0.6, 0.35


class Objective:
    """The marginal likelihoods of some owners, `copies` of each, under rows of priors.

    The owners have `n_tasks` of the tasks each, in turn.
    """

    def __init__(
        self,
        call: Call,
        problem: Problem,
        solver: Solver,
        tasks: np.ndarray,
        n_tasks: np.ndarray,
        copies: int,
    ) -> None:
        self._call, self._problem, self._solver = call, problem, solver
        counts, firsts = n_tasks.repeat(copies), n_tasks.cumsum() - n_tasks
        self._edges = np.r_[0, counts.cumsum()]
        self._sent_edges = None if (n_tasks == 1).all() else call.send(self._edges)
        self.n_points = (
            np.add.reduceat(tasks["n_points"], firsts).repeat(copies) * problem.n_targets
        )
        # They are sorted by size before they are copied, while they are still few.
        sizes = tasks["n_points"]  # NumPy sorts short integers by radix.
        order = sizes.astype(np.min_scalar_type(sizes.max(initial=0))).argsort(kind="stable")
        owners = np.arange(len(n_tasks)).repeat(n_tasks)[order]
        runs = copies * owners[:, None] + np.arange(copies)
        tasks = pick(tasks, order.repeat(copies))
        tasks["prior"] = runs.ravel()
        tasks["index"] = (self._edges[runs] + (order - firsts[owners])[:, None]).ravel()
        self.summary = call.blank((len(tasks), 2))
        self._rows = call.blank((len(tasks), problem.priors.shape[1]))
        self._use(tasks)

    def _use(self, tasks: np.ndarray) -> None:
        self._plan = SortedTasks(tasks)
        self._groups = self._solver.groups(self._call, self._problem, self._plan, True)

    def narrow(self, running: np.ndarray) -> None:
        tasks = self._plan.tasks
        left = np.diff(self._edges) @ running / len(tasks)
        kept = _WORTH_KEEPING * bool(self._groups[-1].capacity) or 1
        kept = kept if isinstance(self._solver, DenseSolver) else _WORTH_KEEPING_IN_SERIES
        if left < (kept if self._call.on_gpu else 1):
            self._use(pick(tasks, np.flatnonzero(running[tasks["prior"]])))

    def values(self, priors: np.ndarray) -> np.ndarray:
        problem = self._problem._replace(priors=self._call.send(priors))
        call, solver = self._call, self._solver
        for group in (
            self._groups if call.on_gpu else solver.groups(call, problem, self._plan, False)
        ):
            if group.capacity:  # A kernel for the value alone would be another to compile.
                solver.differentiate(call, problem, group, self.summary, self._rows)
            else:
                solver.evaluate(call, problem, group, self.summary)
        values = call.fetch(self.summary)[:, 0]
        return (
            values.copy() if self._sent_edges is None else np.add.reduceat(values, self._edges[:-1])
        )

    def with_gradients(self, priors: Array) -> Array:
        problem = self._problem._replace(priors=priors)
        for group in self._groups:
            self._solver.differentiate(self._call, problem, group, self.summary, self._rows)
        if self._sent_edges is None:
            return self._rows
        return totals(self._rows, self._sent_edges)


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
