"""The series solver's likelihood, by the recursions of `_statespace`. Its gradient comes from their
way back, whereas kernels/gp/series.cu carries derivatives forward."""

import numpy as np

from gpustats._runtime.slices import row_numbers
from gpustats._statespace._backend import BACKENDS, Call
from gpustats._statespace.passes import Passes
from gpustats._statespace.records import Outputs, Total
from gpustats.gp._records import MEAN, NOISE, SCALE, Group, Outcome, Problem, powers_of
from gpustats.gp._series.programs import Purpose, program_for, variances
from gpustats.gp._series.steps import Points
from gpustats.gp._series.terms import Expansion


def series_bytes(expansion: Expansion, n_steps: int) -> int:
    """The scratch memory of a task. NumPy needs many at once, to spread the cost of each step."""
    return n_steps * (expansion.size + 2) ** 2 * 8


def series(
    problem: Problem,
    group: Group,
    order: np.ndarray | None,
    expansion: Expansion,
    jitter: float,
    summary: np.ndarray,
    gradients: np.ndarray | None,
) -> Outcome:
    """Writes the summary, and any rows of values and gradients. `order` has the numbers of the rows
    of x, sorted within each task's."""
    tasks, each = group.tasks, problem.n_targets
    points, _ = Points.of(problem, tasks, expansion.column)
    counts, first_points = points.counts, tasks["first_point"].repeat(each)
    if order is not None:
        rows = order[row_numbers(first_points, counts)]
        points = points.take(rows + (points.firsts - first_points).repeat(counts), counts)
    elif (points.gaps() < 0).any():
        return Outcome.UNSORTED
    priors, program = problem.priors[tasks["prior"]], program_for(expansion, Purpose.LIKELIHOOD)
    parameters = np.column_stack([priors, np.full(len(tasks), jitter)]).repeat(each, axis=0)
    with Call(BACKENDS, "cpu", False) as call:
        covariates = points.covariates(program.n_covariates)
        passes = Passes(call, program, points.runs, points.y[:, None], covariates)
        is_singular = _is_singular(expansion, passes, points, parameters)
        totals = (
            passes.filter(parameters) if gradients is None else passes.differentiate(parameters)
        )
    totals[is_singular | np.isnan(totals[:, Total.VALUE])] = np.nan
    totals = totals.reshape(len(tasks), each, -1).sum(axis=1)
    summary[tasks["index"], 0], summary[tasks["index"], 1] = totals[:, Total.VALUE], jitter
    if gradients is not None:
        by_logarithm = priors * powers_of(problem.structure)
        by_logarithm[:, MEAN] = 1
        found = totals[:, Total.END : -1] * by_logarithm
        found[:, SCALE] = totals[:, Total.VALUE]
        gradients[tasks["index"]] = found
    return Outcome.FAILED if np.isnan(totals[:, Total.VALUE]).any() else Outcome.SOUND


def _is_singular(
    expansion: Expansion, passes: Passes, points: Points, parameters: np.ndarray
) -> np.ndarray:
    """Whether an innovation's variance is lost in rounding. It cannot be below the noise."""
    series = np.arange(len(parameters)).repeat(points.counts)
    noise = parameters[series, NOISE] + points.point_noise
    diagonal = sum(variances(expansion, parameters[series].T, points.x)) + noise
    least = points.counts.clip(8, 512)[series] * np.finfo(float).eps * diagonal
    if (is_lost := (noise <= least) & ~np.isnan(points.y)).any():
        expected, spread = np.empty((2, len(series), 1))
        passes.filter(parameters, Outputs(expected=expected, spread=spread))
        is_lost &= ~(spread[:, 0] > least)
    return np.bincount(series[is_lost], minlength=len(parameters)) > 0
