"""Searches for a maximum: inside one kernel, or else with launches for each pass and each step."""

import cupy
import numpy as np

from gpustats._runtime.arrays import FLOAT64, Array, upload
from gpustats._runtime.launch import WARP_SIZE, KernelFile, Workspace, ceil_div, round_up, step
from gpustats._runtime.records import by_value
from gpustats.infer._bounds import Bounds
from gpustats.infer._cuda.rows import THREADS, Members, Plan, sum_rows
from gpustats.infer._cuda.source import model_source
from gpustats.infer._density import Density
from gpustats.infer._records import STEERING, Rows, Search, run_width

CLIMB, _STEER = KernelFile("infer/climb.cu"), KernelFile("infer/steer.cu")
_CHOOSE = KernelFile("infer/choose.cu")

_STEERING = 6  # A steered step takes as long as so many launches.
_FIRST_PASSES = 8  # Most runs need no more. Each later launch allows twice as many.


def start_runs(
    density: Density, rows: Rows, survey: Array, bounds: Bounds, kicks: np.ndarray, search: Search
) -> "_Resident | _Steered":
    plan = Plan.of(rows, density.slopes, search.n_starts, _STEERING)
    common = density, rows, survey, upload(np.vstack([*bounds, kicks])), search
    is_resident = density.is_narrow and plan.n_parts == 1
    return _Resident(*common, plan) if is_resident else _Steered(*common)


class _Runs:
    def __init__(
        self, density: Density, rows: Rows, survey: Array, table: Array, search: Search
    ) -> None:
        self._density, self._rows, self._survey, self._table = density, rows, survey, table
        self._search = search
        shape = rows.count * search.n_starts, run_width(len(density.free))
        self._runs = cupy.ndarray(shape, FLOAT64)

    def best(self) -> Array:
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


class _Resident(_Runs):
    def __init__(
        self, density: Density, rows: Rows, survey: Array, table: Array, search: Search, plan: Plan
    ) -> None:
        super().__init__(density, rows, survey, table, search)
        self._plan, self._members = plan, Members.of(rows)
        self._kernel = CLIMB.followed_by(model_source(density))("climb", "Compiled", plan.lanes)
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
        return super().best()

    def _launch(self, count: int, budget: int) -> None:
        left = cupy.zeros(1 + count, np.uint64)
        self._kernel(
            self._plan.blocks(count),
            THREADS,
            *(self._members.argument, self._survey, self._table, self._runs),
            *(by_value(Search, *self._search), self._waiting, left, count, budget),
        )
        self._waiting = left[1 : 1 + int(left[:1].get()[0])]


class _Steered(_Runs):
    """Each step leaves its run in a queue for a pass of scoring, or in one for Newton's."""

    def __init__(
        self, density: Density, rows: Rows, survey: Array, table: Array, search: Search
    ) -> None:
        super().__init__(density, rows, survey, table, search)
        self._size = size = len(density.free)
        self._entries = upload(np.array([density.free, np.isin(range(size), density.deviations)]))
        self._workspace = Workspace.allocate(len(self._runs), 8 * size * (size + 2))
        self._kernel = _STEER("steer", self._workspace.on_chip)
        self._queues = self._empty_queues()
        self._steer(len(self._runs), None, None, False, self._queues)

    def advance(self) -> bool:
        (counts, numbers, points), following = self._queues, self._empty_queues()
        n_directions = self._density.n_directions
        for is_exact, count in enumerate(counts := counts.get().tolist()):
            if count:
                stage = self._density.newton if is_exact else self._density.scoring
                runs, owners = numbers[is_exact, :, :count]
                totals = sum_rows(stage, self._rows, points[is_exact], owners, n_directions)
                self._steer(count, runs, totals, bool(is_exact), following)
        self._queues = following
        return any(counts)

    def _empty_queues(self) -> tuple[Array, Array, Array]:
        """Their lengths, their runs and those runs' owners, and their trial points."""
        count = len(self._runs)
        numbers = cupy.ndarray((2, 2, count), np.int64)
        return cupy.zeros(2, np.uint64), numbers, cupy.ndarray((2, count, self._size), FLOAT64)

    def _steer(
        self,
        count: int,
        runs: Array | None,
        totals: Array | None,
        is_exact: bool,
        queues: tuple[Array, Array, Array],
    ) -> None:
        density, values = self._density, self._rows.values
        sizes = self._size, len(self._runs), step(values) * values.shape[1]
        kinds = density.outline.n_channels, density.has_prior, density.is_narrow, is_exact
        self._kernel(
            count,
            round_up(self._size, WARP_SIZE),
            *(totals, runs, values, self._entries, self._survey, self._table, self._runs, *queues),
            *(by_value(Search, *self._search), by_value(STEERING, *sizes, *kinds)),
            *self._workspace,
            shared_bytes=self._workspace.shared_bytes,
        )
