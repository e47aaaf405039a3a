"""The bootstrap particle filter: one step at a time, or over whole series."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpustats._core import checks
from gpustats._core.arrays import (
    Array,
    ArrayLike,
    Shape,
    as_array,
    as_rows,
    to_host,
    working_dtype,
)
from gpustats._core.batch import Batched, broadcast_batches
from gpustats._core.call import Call
from gpustats._core.device import Device
from gpustats._core.philox import Rng, key_from
from gpustats._core.pieces import Operand, operand
from gpustats._core.probabilities import logits_for
from gpustats.smc import _diagnosis
from gpustats.smc._arguments import (
    BACKENDS,
    MAX_PARTICLES,
    as_log_weights,
    as_observations,
    require_model,
)
from gpustats.smc._records import INITIAL_STEP, Run, Settings
from gpustats.smc.model import LinearGaussian


class Step(NamedTuple):
    particles: Array
    log_weights: Array
    log_likelihood: Array


@dataclass(frozen=True, eq=False)
class FilterResult(Batched):
    """The result of `filter`. It indexes like an array of its batch shape.

    Attributes
    ----------
    log_likelihood : (...) float64 array
        Its exponential is an unbiased estimate of the likelihood.
    mean, variance : (..., T, D) arrays
        Of the state at each step, given the observations up to that step.
    ess : (..., T) array
        The effective sample size at each step, before resampling.
    """

    log_likelihood: Array
    mean: Array
    variance: Array
    ess: Array

    @property
    def batch_shape(self) -> Shape:
        return self.log_likelihood.shape


def filter(
    observations: ArrayLike,
    model: LinearGaussian,
    *,
    n_particles: int = 1024,
    ess_threshold: float = 0.5,
    rng: Rng = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> FilterResult:
    """Run a particle filter over each series.

    Parameters
    ----------
    observations : (..., T, E) array
        NaN marks a missing channel.
    model : LinearGaussian
    n_particles : int
    ess_threshold : float
        A step resamples if the effective sample size is below this share of the particles.
        0 never resamples and 1 always does.
    rng, dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    FilterResult

    Examples
    --------
    >>> random_walk = LinearGaussian(1, 1, 1, 1, 0, 0)
    >>> result = filter([0.5, np.nan, 1.0], random_walk, n_particles=10_000, rng=0)
    >>> print(result.log_likelihood.round(), result.mean.shape)
    -3.0 (3, 1)
    """
    observations = as_observations(observations, model)
    dtype = working_dtype(dtype, observations)
    settings = _settings(model, n_particles, 0, ess_threshold, rng, keep_particles=False)
    batch = broadcast_batches(observations=observations.shape[:-2], model=model.batch_shape)
    with Call(BACKENDS, device, check, observations) as call:
        run = _run(call, model, settings, batch, dtype, operand(observations, 2, dtype))
        if call.needs_a_look():
            # A bad observation spoils the likelihood, and most flags are for something else.
            if not np.isfinite(to_host(run.log_likelihood)).all():
                checks.require_finite(observations, "observations", dtype, missing=True)
            _diagnosis.report(call, run, model, settings, batch)
        return FilterResult(*[call.give(array, batch) for array in run[:4]])


def step(
    particles: ArrayLike,
    log_weights: ArrayLike,
    observation: ArrayLike,
    model: LinearGaussian,
    *,
    t: int,
    ess_threshold: float = 0.5,
    rng: Rng = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Step:
    """Move the particles, weigh them by one observation, and resample if the ESS is low.

    With one seed, `initial_particles` and then steps t = 0, 1, ... make the draws of `filter`.

    Parameters
    ----------
    particles : (..., P, D) array
        Their dtype sets the precision.
    log_weights : (..., P) array
        They need no normalising.
    observation : (..., E) array
        NaN marks a missing channel.
    model : LinearGaussian
    t : int
        The number of this step. It counts the draws, so one seed serves all steps.
    ess_threshold : float
        As for `filter`.
    rng, dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    particles : (..., P, D) array
    log_weights : (..., P) array
        Normalised.
    log_likelihood : (...) float64 array
        Of this observation, given the earlier ones.

    Examples
    --------
    >>> model = LinearGaussian(1, 1, 1, 1, 0, 0)
    >>> particles, log_weights = initial_particles(model, 100, rng=0), np.zeros(100)
    >>> for t, y in enumerate([0.5, -0.3]):
    ...     particles, log_weights, _ = step(particles, log_weights, y, model, t=t, rng=0)
    >>> particles.shape
    (100, 1)
    """
    particles, log_weights = as_rows(particles, "particles"), as_log_weights(log_weights)
    observation = as_array(observation, "observation")
    observation = observation if observation.ndim else observation[None]
    require_model(model)
    n_particles = log_weights.shape[-1]
    reason = "to match log_weights and the model"
    checks.require_trailing(particles, "particles", (n_particles, model.state_size), reason)
    size = model.observation_size
    checks.require_trailing(observation, "observation", (size,), "to match the model")
    t = checks.as_integer(t, "t", 0, INITIAL_STEP - 1)
    dtype = working_dtype(dtype, particles)
    settings = _settings(model, n_particles, t, ess_threshold, rng, keep_particles=True)
    batch = broadcast_batches(
        particles=particles.shape[:-2],
        log_weights=log_weights.shape[:-1],
        observation=observation.shape[:-1],
        model=model.batch_shape,
    )
    with Call(BACKENDS, device, check, particles, log_weights, observation) as call:
        series = operand(observation[..., None, :], 2, dtype)
        cloud = operand(particles, 2, dtype), operand(logits_for(dtype, log_weights), 1, dtype)
        run = _run(call, model, settings, batch, dtype, series, *cloud)
        if call.needs_a_look():
            checks.require_finite(particles, "particles", dtype)
            checks.require_logits(log_weights, "log_weights")
            checks.require_finite(observation, "observation", dtype, missing=True)
            _diagnosis.report(call, run, model, settings, batch)
        results = run.particles, run.log_weights, run.log_likelihood
        return Step._make([call.give(array, batch) for array in results])


def initial_particles(
    model: LinearGaussian,
    n_particles: int,
    *,
    rng: Rng = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
) -> np.ndarray:
    """Equally weighted draws of the initial state, for `step` to start from.

    Parameters
    ----------
    model : LinearGaussian
    n_particles : int
    rng, dtype, device
        The common options; see `gpustats`. The default dtype is float64.

    Returns
    -------
    (..., P, D) NumPy array
        With the model's batch axes.

    Examples
    --------
    >>> initial_particles(LinearGaussian(1, 1, 1, 1, 5, 0), 2)
    array([[5.],
           [5.]])
    """
    require_model(model)
    nothing = np.empty((0, model.observation_size))
    dtype = working_dtype(dtype, nothing)
    settings = _settings(model, n_particles, 0, 0, rng, keep_particles=True)
    with Call(BACKENDS, device, False) as call:
        run = _run(call, model, settings, model.batch_shape, dtype, operand(nothing, 2, dtype))
        return call.give(run.particles, model.batch_shape)


def _settings(
    model: LinearGaussian,
    n_particles: int,
    first_step: int,
    ess_threshold: float,
    rng: Rng,
    keep_particles: bool,
) -> Settings:
    n_particles = checks.as_integer(n_particles, "n_particles", 1, MAX_PARTICLES)
    share = checks.as_number(ess_threshold, "ess_threshold", 0, 1)
    below = math.inf if share == 1 else share * n_particles
    return Settings(n_particles, model.state_size, first_step, below, key_from(rng), keep_particles)


def _run(
    call: Call,
    model: LinearGaussian,
    settings: Settings,
    batch: Shape,
    dtype: np.dtype,
    *data: Operand,
) -> Run:
    backend = call.backend
    return call.map(
        lambda piece, *arrays: backend.advance(piece, settings, *arrays),
        batch,
        (call.derive(model, *backend.tables(dtype)), *data),
        scratch_bytes=backend.scratch_bytes(settings, model.observation_size, dtype),
    )
