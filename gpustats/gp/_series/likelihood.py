"""Likelihoods and their gradients in linear time, written once for both back ends."""

import itertools

import numpy as np

from gpustats._runtime import executor
from gpustats._runtime.arrays import FLOAT64, Array
from gpustats._runtime.executor import Cost
from gpustats._runtime.tables import pick
from gpustats.gp._backend import Call
from gpustats.gp._plans import SortedTasks, group_of
from gpustats.gp._records import MOST_PRODUCTS, Group, Outcome, Problem, jitter_at
from gpustats.gp._series.steps import order_within
from gpustats.gp._series.terms import expansion_of

# Series within a factor of four of each other's length are cut alike. Shorter ones never are.
_LENGTHS = 4 ** np.arange(4, 31)


class SeriesSolver:
    """For one problem's data. The first pass that meets points out of order has them sorted, for
    all of these tasks."""

    def __init__(self, problem: Problem, tasks: np.ndarray) -> None:
        self._expansion = expansion_of(problem.structure, problem.x.shape[-1])
        self._tasks, self._order = tasks, None

    def groups(
        self, call: Call, problem: Problem, plan: SortedTasks, gradient: bool
    ) -> list[Group]:
        tasks, size = plan.tasks, self._expansion.size + 2
        ends = np.unique([0, *tasks["n_points"].searchsorted(_LENGTHS, "right"), len(tasks)])
        groups = []
        for first, last in itertools.pairwise(ends.tolist()):
            n_steps = max(int(tasks["n_points"][last - 1]), 1) * problem.n_targets
            products = 64 * n_steps * size**2 * self._expansion.width
            n_bytes = call.backend.series_bytes(self._expansion, n_steps)
            for span in executor.cut(call, last - first, Cost(n_bytes, MOST_PRODUCTS // products)):
                groups.append(group_of(call, tasks[first:last][span]))
        return groups

    def evaluate(self, call: Call, problem: Problem, group: Group, summary: Array) -> None:
        self.differentiate(call, problem, group, summary, None)

    def differentiate(
        self, call: Call, problem: Problem, group: Group, summary: Array, gradients: Array
    ) -> None:
        """A task that fails is tried again with ever more jitter, as a matrix would be."""
        for attempt in range(problem.attempts):
            if attempt:
                failed = np.isnan(call.fetch(summary)[group.tasks["index"], 0])
                group = group_of(call, pick(group.tasks, np.flatnonzero(failed)))
            arguments = self._expansion, jitter_at(attempt, FLOAT64), summary, gradients
            outcome = call.backend.series(problem, group, self._order, *arguments)
            if outcome is Outcome.UNSORTED:
                self._order = self._sorted(call, problem)
                outcome = call.backend.series(problem, group, self._order, *arguments)
            if outcome is Outcome.SOUND:
                break

    def _sorted(self, call: Call, problem: Problem) -> Array:
        first, x = self._tasks["first_point"], problem.x.reshape(-1, problem.x.shape[-1])
        edges = np.unique([first, first + self._tasks["n_points"]])
        return order_within(call.xp, x[:, self._expansion.column], call.send(edges))
