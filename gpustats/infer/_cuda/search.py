"""Searches for a maximum: inside a kernel, or else steered from the host with a launch a pass."""

import cupy
import numpy as np

from gpustats._runtime.arrays import FLOAT64, Array, to_host, upload
from gpustats._runtime.launch import Flag, KernelFile, ceil_div, wait
from gpustats._runtime.records import by_value
from gpustats.infer._bounds import Bounds
from gpustats.infer._cuda.rows import THREADS, Members, Plan, sum_rows
from gpustats.infer._cuda.source import model_source
from gpustats.infer._density import Density
from gpustats.infer._records import Rows, Search, Stage, run_width
from gpustats.infer._reference import search as on_host

CLIMB, _CHOOSE = KernelFile("infer/climb.cu"), KernelFile("infer/choose.cu")


def start_runs(
    density: Density, rows: Rows, survey: Array, bounds: Bounds, kicks: np.ndarray, search: Search
) -> "_Resident | _Steered":
    plan = Plan.of(rows, density.slopes, search.n_starts)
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
        self._running, self._is_begun = Flag(), False

    def advance(self) -> bool:
        self._running.word[0] = 0
        self._launch(self._plan.passes_a_launch(self._rows, self._density.newton, len(self._runs)))
        wait()
        return bool(self._running.word[0])

    def best(self) -> Array:
        if not self._is_begun:
            self._launch(0)
        wait()  # After Ctrl-C a launch may still be running, and it writes to the flag.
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

    def _launch(self, budget: int) -> None:
        self._kernel(
            self._plan.blocks(len(self._runs)),
            THREADS,
            *(self._members.argument, self._survey, self._table, self._runs),
            *(by_value(Search, *self._search), len(self._runs), int(not self._is_begun), budget),
            self._running.address,
        )
        self._is_begun = True
