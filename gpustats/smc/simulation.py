"""Drawing states and observations from a model."""

import math

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import checks, executor
from gpustats._runtime.arrays import FLOAT64, Shape, to_host, working_dtype
from gpustats._runtime.batch import broadcast_batches
from gpustats._runtime.device import Device
from gpustats._runtime.errors import warn
from gpustats._runtime.philox import Rng, key_from
from gpustats._runtime.pieces import operand
from gpustats.smc._arguments import AnyModel, Covariates, require_model, with_covariates
from gpustats.smc._backend import BACKENDS, Call
from gpustats.smc._records import INITIAL_STEP, Settings
from gpustats.smc.linear_gaussian import structure_of
from gpustats.smc.results import Simulation


def simulate(
    model: AnyModel,
    n_steps: int,
    *,
    size: int | Shape = (),
    covariates: Covariates = None,
    rng: Rng = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
) -> Simulation:
    """Series drawn from the model, with their states.

    Parameters
    ----------
    model : Model or LinearGaussian
    n_steps : int
    size : int or tuple of int
        The batch shape of the series; it broadcasts with the model's.
    covariates : mapping of (..., n_steps) arrays
    rng, dtype, device
        The common options; see `gpustats`. The default dtype is float64.

    Returns
    -------
    Simulation

    Examples
    --------
    >>> from gpustats.smc import sir
    >>> simulate(sir(763), 14, size=100, rng=0)["infected"].states.shape
    (100, 14)
    """
    require_model(model)
    if reason := structure_of(model).why_no_simulation:
        raise ValueError(f"The model's observations cannot be drawn: {reason}")
    n_steps = checks.as_integer(n_steps, "n_steps", 0, INITIAL_STEP)
    size = checks.as_shape(size)
    data = with_covariates(np.empty((n_steps, 0)), model, covariates)
    batch = broadcast_batches(size=size, model=model.batch_shape, covariates=data.shape[:-2])
    dtype = working_dtype(dtype, data)
    # A key of its own, or a filter with the same seed would have the true path among its particles.
    key = key_from(np.random.SeedSequence(int(key_from(rng))))
    settings = Settings(structure_of(model), dtype, 1, 0.0, 0, key, math.prod(batch))
    with Call(BACKENDS, device, True, data) as call:
        drawn = executor.map_members(
            call,
            lambda piece, *arrays: call.backend.simulate(piece, settings, *arrays),
            batch,
            (
                call.derive(model, *call.backend.tables(structure_of(model), dtype)),
                operand(data, 2, FLOAT64),
            ),
            scratch_bytes=256 * (model.state_size + model.observation_size),
            result_bytes=8 * n_steps * (model.state_size + model.observation_size),
        )
        if call.needs_a_look():
            spoilt = ~np.all([np.isfinite(to_host(part)).all(axis=2) for part in drawn], axis=0)
            if spoilt.any():
                warn(
                    f"The simulation is not finite from step {spoilt[spoilt.any(1)][0].argmax()}"
                    f"{checks.for_members(spoilt.any(axis=1).reshape(batch))}. Look for a "
                    f"distribution's parameter out of range, or an overflow of {dtype}."
                )
        observations, states = (call.give(part, batch) for part in drawn)
        return Simulation(observations, states, model.state_names)
