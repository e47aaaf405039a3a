"""The arguments that the functions of `smc` share."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpustats._core import checks
from gpustats._core.arrays import (
    FLOAT64,
    Array,
    ArrayLike,
    Shape,
    as_array,
    as_rows,
    is_on_gpu,
    namespace,
)
from gpustats._core.batch import broadcast_batches
from gpustats._core.call import Backends
from gpustats._core.philox import Rng, key_from
from gpustats._core.ragged import checked_lengths
from gpustats.smc._records import METHODS, Settings
from gpustats.smc.model import LinearGaussian, Model

BACKENDS = Backends("gpustats.smc")

MAX_PARTICLES = 2**30  # Kernels number the particles of a filter in 32 bits.

AnyModel = LinearGaussian | Model
Covariates = Mapping[str, ArrayLike] | None


def require_model(model: Any) -> None:
    if not isinstance(model, AnyModel):
        checks.require_type(model, "model", Model, "an smc.Model or an smc.LinearGaussian")


def as_observations(observations: ArrayLike, model: AnyModel) -> Array:
    observations = as_rows(observations, "observations")
    require_model(model)
    reason = "to match the model; a batch of scalar series is (B, T, 1)"
    checks.require_trailing(observations, "observations", (model.observation_size,), reason)
    return observations


def as_log_weights(log_weights: ArrayLike) -> Array:
    log_weights = as_array(log_weights, "log_weights")
    checks.require_axes(log_weights, "log_weights", "P")
    checks.as_integer(log_weights.shape[-1], "The number of particles", 1, MAX_PARTICLES)
    return log_weights


def as_method(method: str, name: str) -> int:
    checks.require_choice(method, name, *METHODS)
    return METHODS.index(method)


def settings_for(
    model: AnyModel,
    batch: Shape,
    dtype: np.dtype,
    n_particles: int,
    ess_threshold: float,
    resampling: str,
    rng: Rng,
) -> Settings:
    usual = type(n_particles) is int and type(ess_threshold) is float and type(resampling) is str
    options = (_remembered_options if usual else _options)(n_particles, ess_threshold, resampling)
    return Settings(model._form, dtype, *options, key_from(rng), math.prod(batch))


def _options(n_particles: int, ess_threshold: float, resampling: str) -> tuple[int, float, int]:
    n_particles = checks.as_integer(n_particles, "n_particles", 1, MAX_PARTICLES)
    share = checks.as_number(ess_threshold, "ess_threshold", 0, 1)
    below = math.inf if share == 1 else share * n_particles
    return n_particles, below, as_method(resampling, "resampling")


_remembered_options = functools.lru_cache(maxsize=64)(_options)


class Series(NamedTuple):
    observations: Array
    data: Array  # the covariates and then the observations: (..., T, columns), or ragged rows
    batch_shape: Shape
    lengths: np.ndarray | None = None  # of a ragged batch, in its shape


def as_series(
    observations: ArrayLike, model: AnyModel, lengths: ArrayLike | None, covariates: Covariates
) -> Series:
    observations = as_observations(observations, model)
    data = with_covariates(observations, model, covariates)
    if lengths is None:
        return Series(observations, data, data.shape[:-2])
    if data.ndim != 2:
        raise ValueError(
            f"With lengths, observations must be (rows, E) and each covariate (rows,), but they "
            f"have the batch axes {data.shape[:-2]}."
        )
    lengths = checked_lengths(lengths, len(data))
    if broadcast_batches(lengths=lengths.shape, model=model.batch_shape) != lengths.shape:
        raise ValueError(
            f"The model has batch shape {model.batch_shape}; with lengths it must be one model, "
            f"or one for each of the {len(lengths)} series."
        )
    return Series(observations, data, lengths.shape, lengths)


def with_covariates(observations: Array, model: AnyModel, covariates: Covariates) -> Array:
    """The (..., T) covariates as columns in front of the (..., T, E) observations."""
    names = model._form.covariates
    if not names:
        if covariates is not None and len(covariates):
            raise ValueError("The model takes no covariates; name them when you make it.")
        return observations
    columns = [_covariate(covariates, name, observations.shape[-2])[..., None] for name in names]
    columns.append(observations)
    shapes = zip((*names, "observations"), (column.shape[:-2] for column in columns), strict=True)
    rows = (*broadcast_batches(**dict(shapes)), observations.shape[-2])
    xp = namespace(next(filter(is_on_gpu, columns), observations))
    columns = [xp.asarray(column.astype(FLOAT64)) for column in columns]
    return xp.concatenate([xp.broadcast_to(c, (*rows, c.shape[-1])) for c in columns], axis=-1)


def _covariate(covariates: Any, name: str, n_steps: int) -> Array:
    try:
        given = covariates[name]
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"The model needs covariates={{{name!r}: its values}}.") from None
    values = as_array(given, label := f"covariates[{name!r}]")
    checks.require_trailing(values, label, (n_steps,), "to have a value for each step")
    checks.require_finite(values, label)
    return values
