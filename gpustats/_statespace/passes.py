"""Passes over some series that are on the back end, in parallel over time where they are long.

A long series is cut into segments in one of two ways. Most filters soon forget where they started,
so each segment can overlap its neighbours and find its own bearings. For the others, `joins` works
out each segment's start. Either way the segments must then meet, to nearly the last digit, which
proves the whole equal to one pass. If neither way does, the series is taken whole.
"""

from typing import Any

import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.totals import totals
from gpustats._statespace import joins
from gpustats._statespace._backend import Call
from gpustats._statespace.layout import Layout
from gpustats._statespace.plans import Cut, Plan, Runs, plan_for
from gpustats._statespace.program import Program
from gpustats._statespace.records import Inputs, Outputs, Total


class Passes:
    """Each pass returns a row of totals for each series, on the back end.

    `points` are the parameters of a `Program`, or else the fixed entries of a `Layout`. `plans`
    keeps those that were made for these runs. `cuts` lists the ways that are still worth a try.
    `step_slopes` has the last pass's derivatives by the varying entries, if it went back for them.
    """

    def __init__(
        self,
        call: Call,
        model: Program | Layout,
        runs: Runs,
        observations: Array,
        covariates: Array | None = None,
        earlier: Array | None = None,
        plans: dict[Any, Plan | None] | None = None,
    ) -> None:
        self._call, self.runs, self._plans = call, runs, {} if plans is None else plans
        self._program = model if isinstance(model, Program) else None
        self.layout = model.layout if isinstance(model, Program) else model
        self._observations, self._covariates, self._earlier = observations, covariates, earlier
        self.cuts = list(Cut)
        self.step_slopes: Array = None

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
        for cut in self.cuts:
            key = cut, goes_back, goes_back and out is not None, self._earlier is not None
            if key not in self._plans:
                self._plans[key] = plan_for(call, self.layout, self.runs, *key)
            if (plan := self._plans[key]) is None:
                continue
            inputs = self._inputs(plan, points, fixed)
            if cut is Cut.JOINED:
                with np.errstate(all="ignore"):
                    inputs = joins.joined(call, self.layout, plan, inputs, goes_back)
            by_task = self._once(plan, inputs, points, out, goes_back)
            if plan.sent_edges is None:
                return by_task
            if self._holds(plan, by_task, found := totals(by_task, plan.sent_edges)):
                return found
            self.cuts = [Cut.JOINED, Cut.WHOLE]
        raise AssertionError("Whole series need no proof.")

    def _holds(self, plan: Plan, by_task: Array, by_series: Array) -> bool:
        """Whether each series' segments meet, or it fails in the first, as it would whole."""
        found = self._call.fetch(by_series)
        is_off = (found[:, Total.MISMATCHES] > 0) | np.isnan(found[:, Total.VALUE])
        if not is_off.any():
            return True
        return bool(np.isnan(self._call.fetch(by_task)[plan.edges[:-1][is_off], Total.VALUE]).all())

    def _inputs(self, plan: Plan, points: Array, fixed: Array) -> Inputs:
        varying = None
        if self._program and self.layout.n_varying:
            varying = self._call.backend.varying_entries(
                self._program, points, self._covariates, plan.tasks, plan.n_places
            )
        return Inputs(plan.tasks, self._observations, fixed, varying, self._earlier)

    def _once(
        self, plan: Plan, inputs: Inputs, points: Array, out: Outputs | None, goes_back: bool
    ) -> Array:
        call, layout, program, seams = self._call, self.layout, self._program, None
        self.step_slopes = None
        if plan.sent_edges is not None:
            seams = call.xp.empty((len(plan.table), 2 + 2 * goes_back, layout.seam_width))
        if out is not None and not goes_back:
            found = call.backend.forward(layout, inputs, out, seams, call.flag)
        else:
            found, self.step_slopes = call.backend.backward(
                layout, inputs, out, seams, call.flag, plan.longest
            )
        if seams is not None:
            call.backend.compare_seams(layout, inputs.tasks, seams, found)
        if out is not None or not program:
            return found
        return call.backend.through_entries(
            program, points, self._covariates, inputs, found, self.step_slopes
        )
