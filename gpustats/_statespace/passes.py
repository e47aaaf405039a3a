"""Passes over some series that are on the back end, in parallel over time where they are long.

A filter forgets where it started. So a long series is cut into segments, and each is filtered from
some steps earlier and smoothed from some steps later. The segments must then meet, to nearly the
last digit, which proves the whole equal to one pass. If they do not, the overlap grows. A model
that never forgets ends up in one piece.
"""

from typing import NamedTuple

import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.slices import row_numbers
from gpustats._runtime.totals import totals
from gpustats._statespace._backend import Call
from gpustats._statespace.layout import Layout
from gpustats._statespace.program import Program
from gpustats._statespace.records import Inputs, Outputs, Total

_FIRST_OVERLAP, _GROWTH = 256, 8  # steps
_LEAST_SEGMENTS = 8  # With fewer, the overlaps and a failed try cost more than a cut can gain.


class Runs(NamedTuple):
    """For each series: its first row, its number of steps, and which model it is under."""

    first_row: np.ndarray
    n_steps: np.ndarray
    model: np.ndarray

    def at(self, index: slice | np.ndarray) -> "Runs":
        return Runs._make(array[index] for array in self)


class Plan(NamedTuple):
    """The tasks on the back end, and if any series is cut, where each one's tasks begin."""

    tasks: Array
    edges: Array | None
    longest: int
    n_places: int

    @classmethod
    def of(cls, call: Call, layout: Layout, runs: Runs, overlap: int, goes_back: bool) -> "Plan":
        first_row, n_steps, model = runs
        n_places, series = int(n_steps.sum()), np.arange(len(n_steps))
        first_place, longest = n_steps.cumsum() - n_steps, int(n_steps.max(initial=0))
        length = max(n_places // call.backend.busy_tasks(layout), overlap)
        if longest < _LEAST_SEGMENTS * length:
            whole = first_row, first_place, 0, n_steps, n_steps, series, model, 1
            return cls(call.send(np.stack(np.broadcast_arrays(*whole), 1)), None, longest, n_places)
        counts = np.maximum(-(-n_steps // length), 1)
        series = series.repeat(counts)
        start, end = length * row_numbers(np.zeros_like(counts), counts), n_steps[series]
        stop, first = np.minimum(start + length, end), np.maximum(start - overlap, 0)
        last = np.minimum(stop + overlap * goes_back, end)
        places = first_row[series] + first, first_place[series] + first
        steps = start - first, stop - first, last - first
        tasks = np.stack([*places, *steps, series, model[series], stop == end], axis=1)
        edges = np.r_[0, counts.cumsum()]
        return cls(call.send(tasks), call.send(edges), int(steps[2].max()), n_places)


class Passes:
    """Each pass returns a row of totals for each series, on the back end.

    `points` are the parameters of a `Program`, or else the fixed entries of a `Layout`. `plans`
    keeps those that were made for these runs.
    """

    def __init__(
        self,
        call: Call,
        model: Program | Layout,
        runs: Runs,
        observations: Array,
        covariates: Array | None = None,
        earlier: Array | None = None,
        plans: dict[tuple[int, bool], Plan] | None = None,
    ) -> None:
        self._call, self.runs, self._plans = call, runs, {} if plans is None else plans
        self._program = model if isinstance(model, Program) else None
        self.layout = model.layout if isinstance(model, Program) else model
        self._observations, self._covariates, self._earlier = observations, covariates, earlier
        self._overlap = _FIRST_OVERLAP

    def filter(self, points: Array, out: Outputs | None = None) -> Array:
        return self._run(points, out or Outputs(), False)

    def smooth(self, points: Array, out: Outputs) -> Array:
        return self._run(points, out, True)

    def differentiate(self, points: Array) -> Array:
        """The derivatives by the points follow the totals."""
        return self._run(points, None, True)

    def _run(self, points: Array, out: Outputs | None, goes_back: bool) -> Array:
        call, program = self._call, self._program
        fixed = call.backend.fixed_entries(program, points) if program else points
        while True:
            if (key := (self._overlap, goes_back)) not in self._plans:
                self._plans[key] = Plan.of(call, self.layout, self.runs, *key)
            found = self._once(plan := self._plans[key], points, fixed, out, goes_back)
            if plan.edges is None:
                return found
            found = totals(found, plan.edges)
            seen = call.fetch(found)
            # A series that has failed at one step would fail there after any other cut.
            if not seen[np.isfinite(seen[:, Total.VALUE]), Total.MISMATCHES].any():
                return found
            self._overlap *= _GROWTH

    def _once(
        self, plan: Plan, points: Array, fixed: Array, out: Outputs | None, goes_back: bool
    ) -> Array:
        backend, program, varying = self._call.backend, self._program, None
        if program and self.layout.n_varying:
            varying = backend.varying_entries(
                program, points, self._covariates, plan.tasks, plan.n_places
            )
        inputs = Inputs(plan.tasks, self._observations, fixed, varying, self._earlier)
        options = plan.edges is not None, self._call.flag
        if out is not None and not goes_back:
            return backend.forward(self.layout, inputs, out, *options)
        found, slopes = backend.backward(self.layout, inputs, out, *options, plan.longest)
        if out is not None or not program:
            return found
        return backend.through_entries(program, points, self._covariates, inputs, found, slopes)
