"""From parameters to the entries of a model's matrices, and from their derivatives back."""

from typing import Any

import numpy as np

from gpustats._compiler.playback import Playback
from gpustats._runtime.slices import row_numbers
from gpustats._statespace.layout import Layout
from gpustats._statespace.program import Program, Results
from gpustats._statespace.records import MOST_DOUBLINGS, VANISHED, Inputs, Total, fields_of


def played(program: Program, results: Results, width: int, **inputs: Any) -> np.ndarray:
    """A row of results for each row of the inputs, which are named as on the tape."""
    count = len(inputs["parameter"])
    playback = Playback(
        program.tape, lambda node, _: inputs[node.operation][:, node.detail], (count,)
    )
    rows = np.zeros((count, width))
    for slot, values in zip(results.slots, playback.of(results.nodes), strict=True):
        rows[:, slot] = values
    return rows


def fixed_entries(program: Program, points: np.ndarray) -> np.ndarray:
    """Each model's fixed row, with the stationary part of its initial state."""
    layout = program.layout
    fixed = played(program, program.fixed, layout.n_fixed, parameter=points)
    if layout.has_one_shock:
        shock = fixed[:, layout.shock_slots.shock : layout.first_stationary]
        for slots, n in _copies_of_process(layout):
            fixed[:, slots] = shock[:, -n:, None] * shock[:, None, -n:]
    if layout.stationary:
        transition, sums = _stationary_part(layout, fixed)
        fixed[:, _initial_slots(layout)] = stationary(transition, sums)
    return fixed


def varying_entries(
    program: Program, points: np.ndarray, covariates: np.ndarray, tasks: np.ndarray, n_places: int
) -> np.ndarray:
    """The varying row of each place. The tasks' own steps are all the places, in order."""
    inputs = _by_place(points, covariates, tasks)
    return played(program, program.varying, program.layout.n_varying, **inputs)


def through_entries(
    program: Program,
    points: np.ndarray,
    covariates: np.ndarray,
    inputs: Inputs,
    totals: np.ndarray,
    varying_slopes: np.ndarray,
) -> np.ndarray:
    """Each task's totals, with derivatives by the parameters in place of those by the entries."""
    layout, tasks, weights = program.layout, fields_of(inputs.tasks), totals[:, Total.END :]
    if layout.stationary:
        slots, fixed = _initial_slots(layout), inputs.fixed[tasks.model]
        transition, start = _stationary_part(layout, fixed)[0], fixed[:, slots]
        sums = stationary(transition.mT, weights[:, slots])
        slope = sums[:, :1].mT * start[:, :1] + 2 * sums[:, 1:] @ transition @ start[:, 1:]
        own = weights[:, layout.first_stationary : layout.first_initial]
        own[...] = np.concatenate([slope, sums], axis=1).reshape(own.shape)
    if layout.has_one_shock:
        vector = slice(layout.shock_slots.shock, layout.first_stationary)
        shock, slope = inputs.fixed[tasks.model, vector], weights[:, vector]
        for slots, n in _copies_of_process(layout):
            slope[:, -n:] += 2 * np.vecdot(weights[:, slots], shock[:, None, -n:])
    width = program.n_parameters
    slopes = played(
        program, program.through_fixed, width, parameter=points[tasks.model], weight=weights
    )
    if layout.n_varying:
        by_place = _by_place(points, covariates, inputs.tasks) | {"weight": varying_slopes}
        rows, counts = played(program, program.through_varying, width, **by_place), tasks.stop
        counts = counts - tasks.start
        slopes[counts > 0] += np.add.reduceat(rows, (counts.cumsum() - counts)[counts > 0])
    return np.concatenate([totals[:, : Total.END], slopes], axis=1)


def stationary(transition: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """From c over Q, the m over P with m = A m + c and P = A P A' + Q. NaN if there are none."""
    power, sums = transition, sums.copy()
    for _ in range(MOST_DOUBLINGS):
        is_left = ~(abs(power) < VANISHED).all(axis=(1, 2))
        if not is_left.any():
            return sums
        more = sums @ power.mT
        more[:, 1:] = power @ more[:, 1:]
        sums, power = sums + more, power @ power
    sums[is_left] = np.nan
    return sums


def _copies_of_process(layout: Layout) -> list[tuple[np.ndarray, int]]:
    """The slots of the process covariance and of its stationary part, with their sizes."""
    own = layout.shock_slots
    parts = (own.process, own.size), (own.block, own.n)
    return [(first + np.arange(n * n).reshape(n, n), n) for first, n in parts if n]


def _stationary_part(layout: Layout, fixed: np.ndarray) -> list[np.ndarray]:
    n = len(layout.stationary)
    part = fixed[:, layout.first_stationary : layout.first_initial].reshape(-1, 2 * n + 1, n)
    return np.split(part, [n], axis=1)


def _initial_slots(layout: Layout) -> np.ndarray:
    states = np.array(layout.stationary)
    return layout.first_initial + np.r_[0, 1 + states][:, None] * layout.size + states


def _by_place(points: np.ndarray, covariates: np.ndarray, table: np.ndarray) -> dict[str, Any]:
    tasks = fields_of(table)
    counts = tasks.stop - tasks.start
    rows = row_numbers(tasks.first_row + tasks.start, counts)
    return {"parameter": points[tasks.model.repeat(counts)], "covariate": covariates[rows]}
