"""The model that IF2 filters: the user's, with parameters taking a random walk in its state."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpustats._core.arrays import ArrayLike
from gpustats.smc._tracing.values import as_traced_array
from gpustats.smc._unconstrained import Interval
from gpustats.smc.model import Model

HEAT = "if2_heat"  # the parameter that scales all the walk's steps


def walking_model(
    model: Model,
    intervals: Mapping[str, Interval],
    step_sizes: Mapping[str, ArrayLike],
    n_steps: ArrayLike,
) -> Model:
    """Its state is the model's, then the walkers on the whole line.

    A pass goes on from the last one's particles, so the step t = 0 draws the model's state afresh.
    """
    program, size = model._form, model.state_size
    functions, in_steps = program.functions, program.parameters_of_steps()

    def with_walkers(p: Any, walkers: Any) -> Any:
        p = copy.copy(p)
        for (name, interval), walker in zip(intervals.items(), walkers, strict=True):
            setattr(p, name, interval.constrain(walker))
        return p

    def initial(rng: Any, p: Any) -> tuple[Any, ...]:
        walkers = [interval.release(getattr(p, name)) for name, interval in intervals.items()]
        return (*[0] * size, *walkers)

    def transition(state: Any, rng: Any, p: Any, t: Any) -> tuple[Any, ...]:
        walkers = []
        for name, walker in zip(intervals, state[size:], strict=True):
            steps = 1 if name in in_steps else np.where(t == 0, np.sqrt(p.if2_steps), 0)
            deviation = getattr(p, HEAT) * getattr(p, f"if2_step_{name}") * steps
            walkers.append(rng.normal(walker, deviation))
        p = with_walkers(p, walkers)
        fresh = as_traced_array(functions.initial(rng, p)).ravel()
        before = program.assemble(list(np.where(t == 0, fresh, state[:size])))
        return (*as_traced_array(functions.transition(before, rng, p, t)).flat, *walkers)

    def observe(state: Any, p: Any, t: Any) -> Any:
        return functions.observe(
            program.assemble(list(state[:size])), with_walkers(p, state[size:]), t
        )

    parameters = model.parameters | {HEAT: 1, "if2_steps": n_steps}
    parameters |= {f"if2_step_{name}": value for name, value in step_sizes.items()}
    return Model(initial, transition, observe, parameters, covariates=program.covariates)
