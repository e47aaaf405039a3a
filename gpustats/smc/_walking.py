"""The model that IF2 filters: the user's, with parameters taking a random walk in its state."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpustats._compiler.values import as_traced_array
from gpustats._fitting.intervals import Interval
from gpustats._runtime.arrays import ArrayLike
from gpustats.smc._tracing.program import Program
from gpustats.smc.model import Model

HEAT = "if2_heat"  # the parameter that scales all the walk's steps


def walking_model(
    model: Model, intervals: Mapping[str, Interval], step_sizes: np.ndarray, n_steps: ArrayLike
) -> Model:
    """Its state is the model's, then the walkers on the whole line.

    `intervals` has the labels of the entries that walk, and `step_sizes` is (..., walkers). A pass
    goes on from the last one's particles, so the step t = 0 draws the model's state afresh.
    """
    walking = _traced(model._structure, tuple(intervals.items()))
    return walking.replace(**model.parameters, if2_steps=n_steps, if2_step_sizes=step_sizes)


@functools.lru_cache(maxsize=16)
def _traced(program: Program, bounds: tuple[tuple[str, Interval], ...]) -> Model:
    size, intervals = program.state_size, dict(bounds)
    functions, in_steps = program.functions, program.parameters_of_steps()
    variables, layout = program.parameters, program.state

    def entries_of(p: Any) -> dict[str, Any]:
        flat = (
            entry for name in variables.names for entry in as_traced_array(getattr(p, name)).flat
        )
        return dict(zip(variables.labels, flat, strict=True))

    def with_walkers(p: Any, walkers: Any) -> Any:
        entries, p = entries_of(p), copy.copy(p)
        for (label, interval), walker in zip(intervals.items(), walkers, strict=True):
            entries[label] = interval.constrain(walker)
        vars(p).update(variables.traced(list(entries.values())))
        return p

    def initial(rng: Any, p: Any) -> tuple[Any, ...]:
        entries = entries_of(p)
        return (*[0] * size, *(own.release(entries[label]) for label, own in intervals.items()))

    def transition(state: Any, rng: Any, p: Any, t: Any) -> tuple[Any, ...]:
        walkers = []
        for label, walker, step in zip(intervals, state[size:], p.if2_step_sizes, strict=True):
            steps = 1 if label in in_steps else np.where(t == 0, np.sqrt(p.if2_steps), 0)
            walkers.append(rng.normal(walker, getattr(p, HEAT) * step * steps))
        p = with_walkers(p, walkers)
        fresh = layout.flatten(functions.initial(rng, p), "initial")
        before = layout.assemble(list(np.where(t == 0, fresh, state[:size])))
        return (*layout.flatten(functions.transition(before, rng, p, t), "transition"), *walkers)

    def observe(state: Any, p: Any, t: Any) -> Any:
        return functions.observe(layout.assemble(state[:size]), with_walkers(p, state[size:]), t)

    shapes = variables.shapes | {HEAT: (), "if2_steps": (), "if2_step_sizes": (len(intervals),)}
    parameters = {name: np.ones(own) for name, own in shapes.items()}
    shapes, covariates = shapes | program.covariates.shapes, program.covariates.names
    return Model(initial, transition, observe, parameters, covariates=covariates, shapes=shapes)
