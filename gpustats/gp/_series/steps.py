"""The points of some series in order, as the covariates of their steps."""

from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.slices import row_numbers
from gpustats._statespace.plans import Runs
from gpustats.gp._records import Problem
from gpustats.gp._series.programs import Step


def order_within(xp: Any, x: Array, edges: Array) -> Array:
    """The rows' numbers, sorted by x between each two edges. Ties keep their order."""
    order = xp.argsort(x, kind="stable")
    return order[xp.argsort(xp.searchsorted(edges, order, "right"), kind="stable")]


class Points(NamedTuple):
    """Flat arrays on the host, with the series one after another. A y of NaN is not observed."""

    x: np.ndarray
    y: np.ndarray
    point_noise: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, problem: Problem, tasks: np.ndarray, column: int) -> tuple["Points", np.ndarray]:
        """A series for each target of each task, in the order of the data. Also their places in
        y. The problem is on the host."""
        tasks, outputs = tasks.repeat(problem.n_targets), np.arange(problem.n_targets)
        outputs, counts = np.resize(outputs, len(tasks)), tasks["n_points"]
        steps = row_numbers(np.zeros_like(counts), counts)
        x = problem.x.reshape(-1, problem.x.shape[-1])[:, column]

        def places(first: str) -> np.ndarray:
            return (tasks[first] + outputs).repeat(counts) + problem.n_outputs * steps

        def entries(array: Array, index: np.ndarray) -> np.ndarray:
            return array.reshape(-1)[index].astype(float, copy=False)

        targets, noise = places("first_target"), problem.point_noise
        noise = np.zeros(len(steps)) if noise is None else entries(noise, places("first_noise"))
        x = x[tasks["first_point"].repeat(counts) + steps].astype(float, copy=False)
        return cls(x, entries(problem.y, targets), noise, counts), targets

    @property
    def firsts(self) -> np.ndarray:
        return self.counts.cumsum() - self.counts

    @property
    def runs(self) -> Runs:
        """Each under a model of its own."""
        return Runs(self.firsts, self.counts, np.arange(len(self.counts)))

    def take(self, rows: np.ndarray | slice, counts: np.ndarray) -> "Points":
        return Points(self.x[rows], self.y[rows], self.point_noise[rows], counts)

    def gaps(self) -> np.ndarray:
        gaps = np.diff(self.x, prepend=self.x[:1])
        gaps[self.firsts[self.counts > 0]] = 0
        return gaps

    def covariates(self, width: int) -> np.ndarray:
        found = np.zeros((len(self.x), width))
        found[:, Step.GAP], found[:, Step.X] = self.gaps(), self.x
        found[:, Step.POINT_NOISE] = self.point_noise
        if width > Step.IS_FIRST:
            found[self.firsts[self.counts > 0], Step.IS_FIRST] = 1
        return found
