"""The work of a call that keeps nothing: its problem, tasks and summary."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from gpustats._runtime import checks, executor
from gpustats._runtime.arrays import FLOAT64, Array, ArrayLike, Shape
from gpustats._runtime.executor import Cost
from gpustats._runtime.members import Extent
from gpustats._runtime.tables import pick
from gpustats._runtime.totals import totals
from gpustats.gp import _dense, _diagnosis, _priors, _solvers, _streamed
from gpustats.gp._backend import BACKENDS, Call, GPUBackend
from gpustats.gp._data import Data, Queries
from gpustats.gp._plans import MOST_KEPT, SortedTasks, plan_for
from gpustats.gp._records import NO_SCREENING, Group, Moments, Problem
from gpustats.gp._settings import Settings
from gpustats.gp._solvers import Solver

_GPU = cast(GPUBackend, BACKENDS.cuda)
_BYTE = Cost(1)


class _Arrangement(NamedTuple):
    """All that follows from a call's hyperparameters and shapes."""

    layout: _priors.PriorLayout
    priors: Array
    batch: Shape
    queries: Queries
    groups: list[Group]
    n_tasks: int
    solver: Solver


class _Segment(NamedTuple):
    """Some tasks whose data is on the card, with some of their new points."""

    problem: Problem
    groups: list[Group]
    summary: Array
    tasks: slice  # of the whole batch
    places: slice | np.ndarray  # of the new points, among the results
    n_new: int
    solver: Solver


class Regression:
    def __init__(
        self,
        call: Call,
        data: Data,
        prior: _priors.Prior,
        settings: Settings,
        x_new: Array | None = None,
        lengths_new: ArrayLike | None = None,
        gradient: bool = False,
        doubted: bool = False,
    ) -> None:
        """The prior is `doubted` if its mean was left at the default."""
        covariance, noise, mean = prior
        _priors.require_covariance(covariance)
        self._call, self._data, self._covariance, self._x_new = call, data, covariance, x_new
        self._settings, self._gradient = settings, gradient
        self._tasks: Any = None  # by index, if the data goes through the card in slices
        # Arranging a small call takes longer than its kernel, so the covariance keeps the result.
        key = None
        plain = data.lengths is lengths_new is data.point_noise is None and not data.outputs
        if plain and isinstance(noise, (float, int)) and isinstance(mean, (float, int)):
            shapes = data.x.shape, data.y.shape, None if x_new is None else x_new.shape
            key = (
                shapes,
                noise,
                mean,
                settings,
                gradient,
                call.place,
                executor.capacity(call, 0, _BYTE),
            )
        found: _Arrangement | None = covariance._derived.get(key)
        if found and not self._most_rows(found.batch, found.queries, found.layout):
            self.problem = settings.problem(call, data, found.layout.structure, found.priors, x_new)
        else:
            found, self.problem = self._arrange(prior, settings, lengths_new, gradient)
            on_chip = all(group.capacity for group in found.groups)
            whole = self._tasks is None and not found.queries.folded
            if key and on_chip and whole and found.n_tasks <= MOST_KEPT:
                covariance._remember(key, found)
        self.layout, _, self.batch, self.queries, self.groups, n_tasks, self._solver = found
        self.summary = (call.xp if self._tasks is None else np).ndarray((n_tasks, 2), FLOAT64)
        self._doubted, self._is_screened = prior if doubted else None, False
        self._screening = _diagnosis.screening_for(data, self.problem, self._doubted)

    def _most_rows(self, batch: Shape, queries: Queries, layout: _priors.PriorLayout) -> int:
        if not self._call.streams:
            return 0
        data, width = self._data, len(layout.powers) * self._gradient
        n_results = 2 * math.prod(queries.shape) * data.n_outputs
        return _streamed.most_rows(
            self._call, data, math.prod(batch), width, self._x_new, n_results
        )

    def _arrange(
        self,
        prior: _priors.Prior,
        settings: Settings,
        lengths_new: ArrayLike | None,
        gradient: bool,
    ) -> tuple[_Arrangement, Problem]:
        call, data, n_dims = self._call, self._data, self._data.x.shape[-1]
        layout = self._covariance._derive(_priors.layout_of, n_dims)
        priors = _priors.on_backend(call, *prior, n_dims)
        batch = data.batch_with(priors.batch_shape)
        queries = Queries(None, Extent((), 0), (), ())
        if self._x_new is not None:
            queries = Queries.checked(self._x_new, lengths_new, batch, n_dims)
        self._most = self._most_rows(batch, queries, layout)
        problem = settings.problem(
            None if self._most else call,
            data,
            layout.structure,
            priors.values.rows,
            queries.x_new,
            call.flag,
        )
        sizes = problem.n_outputs, problem.n_targets
        plan = plan_for(data.extents(), queries.extent, priors.batch_shape, batch, *sizes)
        self._name = settings.solver
        if self._x_new is None:
            counts = plan.tasks["n_points"]
            self._name = _solvers.for_likelihoods(
                call, self._name, layout.structure, n_dims, counts
            )
        solver = _solvers.solver_for(self._name, problem, plan.tasks)
        if self._most:
            self._tasks, groups = pick(plan.tasks, plan.tasks["index"].argsort()), []
        else:
            groups = solver.groups(call, problem, plan, gradient)
        queries = queries._replace(x_new=None)
        return _Arrangement(
            layout, problem.priors, batch, queries, groups, len(plan.tasks), solver
        ), problem

    def _segments(self) -> Iterator[_Segment]:
        """Each has a summary of its own on the card, which then goes to its place in the whole."""
        call, settings = self._call, self._settings
        segments = _streamed.in_segments(
            call, self.problem, settings.stored, self._tasks, self._most
        )
        for problem, tasks, places, count in segments:
            own = slice(int(tasks["index"][0]), int(tasks["index"][-1]) + 1)
            tasks["index"] -= own.start
            solver = _solvers.solver_for(self._name, problem, tasks)
            groups = solver.groups(call, problem, SortedTasks(tasks), self._gradient)
            summary = call.xp.ndarray((len(tasks), 2), FLOAT64)
            yield _Segment(problem, groups, summary, own, places, count, solver)
            executor.store(self.summary, own, summary)

    def evaluate(self) -> Array:
        """Each member's log marginal likelihood."""
        whole = self.problem, self.groups, self.summary, self._solver
        parts: Any = [whole] if self._tasks is None else self._segments()
        for problem, groups, summary, *_, solver in parts:
            for group in groups:
                solver.evaluate(self._call, problem, group, summary)
        return self._totals(self.summary)[:, 0]

    def gradients(self) -> Array:
        """Each member's row of its value and its gradient."""
        call, width = self._call, len(self.layout.powers)

        def differentiated(
            problem: Problem, groups: list[Group], summary: Array, solver: Solver
        ) -> Array:
            rows = call.xp.ndarray((len(summary), width), FLOAT64)
            for group in groups:
                solver.differentiate(call, problem, group, summary, rows)
            return rows

        if self._tasks is None:
            return self._totals(
                differentiated(self.problem, self.groups, self.summary, self._solver)
            )
        rows = executor.gather(
            self._segments(),
            lambda segment: (segment.tasks, differentiated(*segment[:3], segment.solver)),
            len(self.summary),
            np,
        )
        return self._totals(rows)

    def predictions(self) -> Moments:
        call, outputs, dtype = self._call, self._data.outputs, self._settings.dtype

        def evaluated(
            problem: Problem, groups: list[Group], summary: Array, shape: Shape
        ) -> Moments:
            out = Moments(call.xp.ndarray(shape, dtype), call.xp.ndarray(shape, dtype))
            for group in groups:
                _dense.evaluate(call, problem, group, summary, out, self._screening or NO_SCREENING)
                self._is_screened |= group.capacity > 0
            return out

        if self._tasks is None:
            return evaluated(self.problem, self.groups, self.summary, self.queries.shape + outputs)
        return executor.gather(
            self._segments(),
            lambda segment: (segment.places, evaluated(*segment[:3], (segment.n_new, *outputs))),
            math.prod(self.queries.shape),
            np,
        )

    def report(self, gradients: Array | None = None) -> None:
        if not (call := self._call).checks:
            return
        if self._screening and not self._is_screened:
            _GPU.screen(self.problem, self._screening)
        needs_a_look = call.needs_a_look()
        if not self._screening or call.is_hinted():
            _diagnosis.report_misreadings(self._data, self._doubted)
        if needs_a_look:
            dtype = self.problem.dtype
            self._data.require_valid(dtype)
            if self._x_new is not None:
                checks.require_finite(self._x_new, "x_new", dtype)
            _diagnosis.report(self.summary, self._data, self.batch, dtype, self._covariance.failed)
            if gradients is not None:
                _diagnosis.report_overflow(gradients, self.batch, dtype)

    def _totals(self, rows: Array) -> Array:
        """The sum over each member's tasks."""
        if (each := self.problem.n_outputs // self.problem.n_targets) == 1:
            return rows
        edges = np.arange(0, len(rows) + 1, each)
        return totals(rows, edges if self._tasks is not None else self._call.send(edges))
