"""Searches for a maximum: inside a kernel, or else steered from the host with a launch a pass."""

import cupy
import numpy as np

from gpustats._runtime.arrays import FLOAT64, Array, to_host, upload
from gpustats._runtime.launch import KernelFile, ceil_div
from gpustats._runtime.records import by_value
from gpustats.infer._bounds import Bounds
from gpustats.infer._cuda.rows import THREADS, Members, Plan, sum_rows
from gpustats.infer._cuda.source import model_source
from gpustats.infer._density import Density
from gpustats.infer._records import Rows, Search, Stage, run_width
from gpustats.infer._reference import search as on_host

CLIMB, _CHOOSE = KernelFile("infer/climb.cu"), KernelFile("infer/choose.cu")

_STEERING = 6  # A step on the host takes as long as so many launches.
_FIRST_PASSES = 8  # Most runs need no more. Each later launch allows twice as many.


def start_runs(
    density: Density, rows: Rows, survey: Array, bounds: Bounds, kicks: np.ndarray, search: Search
) -> "_Resident | _Steered":
    plan = Plan.of(rows, density.slopes, search.n_starts, _STEERING)
    if density.is_narrow and plan.n_parts == 1:
        return _Resident(density, rows, survey, upload(np.vstack([*bounds, kicks])), search, plan)

    def evaluate(stage: Stage, points: np.ndarray, owners: np.ndarray, n: int) -> np.ndarray:
        return sum_rows(stage, rows, upload(points), upload(owners), n).get()

    return _Steered(density, evaluate, to_host(rows.values), to_host(survey), bounds, kicks, search)


class _Steered(on_host.Runs):
    def best(self) -> Array:
        return upload(super().best())


class _Resident:
    def __init__(
        self, density: Density, rows: Rows, survey: Array, table: Array, search: Search, plan: Plan
    ) -> None:
        self._density, self._rows, self._survey, self._table = density, rows, survey, table
        self._search, self._plan, self._members = search, plan, Members.of(rows)
        self._kernel = CLIMB.followed_by(model_source(density))("climb", "Compiled", plan.lanes)
        self._runs = cupy.ndarray(
            (rows.count * search.n_starts, run_width(len(density.free))), FLOAT64
        )
        self._waiting: Array | None = None
        self._budget = _FIRST_PASSES

    def advance(self) -> bool:
        count = len(self._runs if self._waiting is None else self._waiting)
        most = self._plan.passes_a_launch(self._rows, self._density.newton, count)
        self._launch(count, min(self._budget, most))
        self._budget *= 2
        return bool(self._waiting is not None and len(self._waiting))

    def best(self) -> Array:
        if self._waiting is None:
            self._launch(len(self._runs), 0)
        (count, width), n_starts = (self._rows.count, self._runs.shape[1]), self._search.n_starts
        if n_starts == 1:
            return self._runs
        best = cupy.ndarray((count, width), FLOAT64)
        _CHOOSE("choose_runs")(
            ceil_div(count, THREADS),
            THREADS,
            *(self._runs, self._survey, best, count, n_starts, width, int(self._density.has_prior)),
        )
        return best

    def _launch(self, count: int, budget: int) -> None:
        left = cupy.zeros(1 + count, np.uint64)
        self._kernel(
            self._plan.blocks(count),
            THREADS,
            *(self._members.argument, self._survey, self._table, self._runs),
            *(by_value(Search, *self._search), self._waiting, left, count, budget),
        )
        self._waiting = left[1 : 1 + int(left[:1].get()[0])]
