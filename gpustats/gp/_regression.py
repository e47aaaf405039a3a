"""The work of a call that keeps nothing: its problem, tasks and summary."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpustats._core import checks
from gpustats._core.arrays import FLOAT64, Array, ArrayLike, Shape
from gpustats._core.call import Call
from gpustats._core.tables import pick
from gpustats.gp import _dense, _diagnosis, _priors, _streamed
from gpustats.gp._data import Data, Extent, Queries
from gpustats.gp._plans import MOST_KEPT, Plan, plan_for
from gpustats.gp._records import Group, Moments, Problem
from gpustats.gp._settings import Settings


class _Arrangement(NamedTuple):
    """All that follows from a call's hyperparameters and shapes."""

    layout: _priors.Layout
    priors: Array
    batch: Shape
    queries: Queries
    groups: list[Group]
    n_tasks: int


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
    ) -> None:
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
            key = shapes, noise, mean, settings, gradient, call.place, call.capacity(1)
        found: _Arrangement | None = covariance._derived.get(key)
        if found and not self._most_rows(found.queries):
            self.problem = settings.problem(call, data, found.layout.form, found.priors, x_new)
        else:
            found, self.problem = self._arrange(prior, settings, lengths_new, gradient)
            on_chip = all(group.capacity for group in found.groups)
            whole = self._tasks is None and not found.queries.folded
            if key and on_chip and whole and found.n_tasks <= MOST_KEPT:
                covariance._remember(key, found)
        self.layout, _, self.batch, self.queries, self.groups, n_tasks = found
        self.summary = call.xp.ndarray((n_tasks, 2), FLOAT64)

    def _most_rows(self, queries: Queries) -> int:
        n_results = 2 * math.prod(queries.shape) * self._data.n_outputs
        return _streamed.most_rows(self._call, self._data, self._x_new, n_results)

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
        self._most = self._most_rows(queries)
        problem = settings.problem(
            None if self._most else call,
            data,
            layout.form,
            priors.values.rows,
            queries.x_new,
            call.flag,
        )
        sizes = problem.n_outputs, problem.n_targets
        plan = plan_for(data.extents(), queries.extent, priors.batch_shape, batch, *sizes)
        if self._most:
            self._tasks, groups = pick(plan.tasks, plan.tasks["index"].argsort()), []
        else:
            groups = plan.groups(call, problem, settings.solver, gradient)
        queries = queries._replace(x_new=None)
        return _Arrangement(
            layout, problem.priors, batch, queries, groups, len(plan.tasks)
        ), problem

    def _legs(self) -> Iterator[tuple[Problem, list[Group], slice | np.ndarray, int]]:
        call, settings = self._call, self._settings
        legs = _streamed.in_legs(call, self.problem, settings.stored, self._tasks, self._most)
        for problem, tasks, places, count in legs:
            groups = Plan(tasks).groups(call, problem, settings.solver, self._gradient)
            yield problem, groups, places, count

    def each_group(self) -> Iterator[tuple[Problem, Group]]:
        for problem, groups, *_ in (
            [(self.problem, self.groups)] if self._tasks is None else self._legs()
        ):
            yield from ((problem, group) for group in groups)

    def predictions(self) -> Moments:
        call, outputs, dtype = self._call, self._data.outputs, self._settings.dtype

        def evaluated(problem: Problem, groups: list[Group], shape: Shape) -> Moments:
            out = Moments(call.xp.ndarray(shape, dtype), call.xp.ndarray(shape, dtype))
            for group in groups:
                _dense.evaluate(call, problem, group, self.summary, out)
            return out

        if self._tasks is None:
            return evaluated(self.problem, self.groups, self.queries.shape + outputs)
        results = Moments(*np.empty((2, math.prod(self.queries.shape), *outputs), dtype))
        for problem, groups, places, count in self._legs():
            found = evaluated(problem, groups, (count, *outputs))
            for result, part in zip(results, found, strict=True):
                call.store(result, places, part)
        return results

    def report(self, gradients: Array | None = None) -> None:
        if self._call.needs_a_look():
            dtype = self.problem.dtype
            self._data.require_valid(dtype)
            if self._x_new is not None:
                checks.require_finite(self._x_new, "x_new", dtype)
            _diagnosis.report(self.summary, self._data, self.batch, dtype, self._covariance.failed)
            if gradients is not None:
                _diagnosis.report_overflow(gradients, self.batch, dtype)

    def totals(self, rows: Array) -> Array:
        """The sum over each member's tasks."""
        return self._call.backend.totals(rows, self.problem.n_outputs // self.problem.n_targets)
