"""Particle filters: over whole series, or one step at a time."""

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import checks
from gpustats._runtime.arrays import Array, ArrayLike, as_array, as_rows, to_host, working_dtype
from gpustats._runtime.batch import broadcast_batches, pickled_on_host
from gpustats._runtime.device import Device
from gpustats._runtime.philox import Rng
from gpustats._runtime.probabilities import logits_for
from gpustats._runtime.spreading import spread
from gpustats._runtime.tabular import tabular
from gpustats.smc import _diagnosis
from gpustats.smc._arguments import (
    SERIES,
    AnyModel,
    Covariates,
    Series,
    as_log_weights,
    as_series,
    for_one_step,
    require_model,
    settings_for,
    with_covariates,
    work_of,
)
from gpustats.smc._backend import BACKENDS, Call
from gpustats.smc._filters import Filters
from gpustats.smc._records import INITIAL_STEP
from gpustats.smc.linear_gaussian import structure_of
from gpustats.smc.results import FilterResult, given


@pickled_on_host
class Step(NamedTuple):
    particles: Array
    log_weights: Array
    log_likelihood: Array


@tabular(SERIES._replace(by_row=dict.fromkeys(FilterResult._of_steps(), 0)), work_of)
def filter(
    observations: ArrayLike,
    model: AnyModel,
    *,
    n_particles: int | None = None,
    ess_threshold: float = 0.5,
    resampling: str = "systematic",
    quantiles: ArrayLike | None = None,
    keep: Literal["last", "all", "none"] = "last",
    after: FilterResult | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    covariates: Covariates = None,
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
    model : Model or LinearGaussian
    n_particles : int
        By default 1024, or as many as `after` has.
    ess_threshold : float
        A step resamples if the effective sample size is below this share of the particles.
        0 never resamples and 1 always does.
    resampling : str
        One of the methods of `resample`.
    quantiles : list of numbers from 0 to 1, optional
        The levels at which to find the state's quantiles at each step.
    keep : "last", "all" or "none"
        The steps whose particles are returned.
    after : FilterResult, optional
        An earlier result to go on from. With the same seed, the draws are those of one long run.
    lengths : (B,) array, optional
        Makes `observations` the concatenated rows of a ragged batch.
    by : (rows,) keys, or several columns of them, optional
        In place of `lengths`, each row's member, in any order. See `gpustats`.
    covariates : mapping of (..., T) arrays, optional
        By the names that the model lists. A pandas DataFrame serves. The axes of a vector or a
        matrix come after T.
    rng, dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    FilterResult

    Examples
    --------
    >>> from gpustats.smc import LinearGaussian
    >>> random_walk = LinearGaussian(1, 1, 1, 1, 0, 0)
    >>> result = filter([0.5, np.nan, 1.0], random_walk, n_particles=10_000, rng=0)
    >>> print(result.log_likelihood.round(), result.mean.shape)
    -3.0 (3, 1)
    """
    series = as_series(observations, model, lengths, covariates)
    checks.require_choice(keep, "keep", "last", "all", "none")
    levels = None if quantiles is None else _as_levels(quantiles)
    dtype, ragged = working_dtype(dtype, series.observations), series.lengths is not None
    batch = series.batch_under(model)
    cloud: tuple[Array, Array] | None = None
    first_steps: Any = 0
    if after is not None:
        cloud, first_steps = _cloud_of(after, model, n_particles), after.next_step
        batch = broadcast_batches(observations=batch, after=after.batch_shape)
        if ragged and batch != series.batch_shape:
            raise ValueError(
                f"after has batch shape {after.batch_shape}, but lengths {series.batch_shape}."
            )
    n_particles = cloud[1].shape[-1] if cloud else 1024 if n_particles is None else n_particles
    settings = settings_for(model, batch, dtype, n_particles, ess_threshold, resampling, rng)
    settings.keep_particles, settings.keep_history = keep != "none", keep == "all"
    with Call(BACKENDS, device, check, series.data) as call:
        filters = Filters(call, model, series, settings, batch, cloud, first_steps)
        run = filters.run(levels)
        fields = given(call, run, batch, ragged)
        if call.needs_a_look():
            # A bad observation spoils the likelihood, and most flags are for something else.
            if not np.isfinite(to_host(run.log_likelihood)).all():
                checks.require_finite(series.observations, "observations", dtype, missing=True)
            _diagnosis.report(filters, run)
        if after is not None:
            fields["log_likelihood"] += call.hand_over(np.asarray(to_host(after.log_likelihood)))
        next_step = first_steps + (series.lengths if ragged else series.data.shape[-2])
        fields["next_step"] = (
            next_step if type(next_step) is int else np.broadcast_to(next_step, batch)
        )
        fields["state_names"], fields["lengths"] = model.state_names, series.lengths
        return FilterResult._from_fields(fields)


def _as_levels(quantiles: ArrayLike) -> np.ndarray:
    levels = np.atleast_1d(checks.finite_parameter(quantiles, "quantiles"))
    if levels.ndim != 1:
        raise ValueError(f"quantiles has shape {levels.shape}; pass a list of levels.")
    checks.reject((levels < 0) | (levels > 1), levels, "quantiles", "a level is from 0 to 1.")
    return levels


def _cloud_of(after: Any, model: AnyModel, n_particles: int | None) -> tuple[Array, Array]:
    checks.require_type(after, "after", FilterResult, "what filter returned")
    if after.particles is None:
        raise ValueError("after has no particles; make it with keep='last'.")
    if after.state_names != model.state_names:
        raise ValueError(
            f"after's state has the names {after.state_names}, but the model's {model.state_names}."
        )
    shape = after.log_weights.shape[-1] if n_particles is None else n_particles, model.state_size
    checks.require_trailing(
        after.particles, "after.particles", shape, "to match n_particles and the model"
    )
    return after.particles, after.log_weights


@spread(work_of)
def step(
    particles: ArrayLike,
    log_weights: ArrayLike,
    observation: ArrayLike,
    model: AnyModel,
    *,
    t: int,
    ess_threshold: float = 0.5,
    resampling: str = "systematic",
    covariates: Covariates = None,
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
    model : Model or LinearGaussian
    t : int
        The number of this step. It counts the draws, so one seed serves all steps.
    ess_threshold, resampling
        As for `filter`.
    covariates : mapping of (...) arrays, optional
        Their values at this step.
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
    >>> from gpustats.smc import LinearGaussian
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
    data = with_covariates(observation[..., None, :], model, for_one_step(covariates, model))
    batch = broadcast_batches(
        particles=particles.shape[:-2],
        log_weights=log_weights.shape[:-1],
        observation=data.shape[:-2],
        model=model.batch_shape,
    )
    settings = settings_for(model, batch, dtype, n_particles, ess_threshold, resampling, rng)
    settings.normalised = False
    with Call(BACKENDS, device, check, particles, log_weights, data) as call:
        series = Series(observation, data, data.shape[:-2])
        cloud = (particles, logits_for(dtype, log_weights))
        filters = Filters(call, model, series, settings, batch, cloud, t)
        run = filters.run()
        if call.needs_a_look():
            checks.require_finite(particles, "particles", dtype)
            checks.require_logits(log_weights, "log_weights")
            checks.require_finite(observation, "observation", dtype, missing=True)
            _diagnosis.report(filters, run)
        results = run.particles, run.log_weights, run.log_likelihood
        return Step._make([call.give(array, batch) for array in results])


def initial_particles(
    model: AnyModel,
    n_particles: int,
    *,
    rng: Rng = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
) -> np.ndarray:
    """Equally weighted draws of the initial state, for `step` to start from.

    Parameters
    ----------
    model : Model or LinearGaussian
    n_particles : int
    rng, dtype, device
        The common options; see `gpustats`. The default dtype is float64.

    Returns
    -------
    (..., P, D) NumPy array
        With the model's batch axes.

    Examples
    --------
    >>> from gpustats.smc import LinearGaussian
    >>> initial_particles(LinearGaussian(1, 1, 1, 1, 5, 0), 2)
    array([[5.],
           [5.]])
    """
    require_model(model)
    batch = model.batch_shape
    nothing = np.empty((0, structure_of(model).covariates.size + model.observation_size))
    settings = settings_for(
        model, batch, working_dtype(dtype, nothing), n_particles, 0, "systematic", rng
    )
    with Call(BACKENDS, device, False) as call:
        run = Filters(call, model, Series(nothing, nothing, ()), settings, batch).run()
        return call.give(run.particles, batch)
