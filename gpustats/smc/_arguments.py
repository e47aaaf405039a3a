"""The arguments that the functions of `smc` share."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from gpustats._runtime import checks, share
from gpustats._runtime.arrays import (
    Array,
    ArrayLike,
    Shape,
    as_array,
)
from gpustats._runtime.batch import broadcast_batches
from gpustats._runtime.covariates import Covariates, columns_of, narrow, side_by_side
from gpustats._runtime.philox import Rng, key_from
from gpustats._runtime.ragged import checked_lengths
from gpustats._runtime.spreading import Arguments, Work
from gpustats._runtime.tabular import Roles, Translation
from gpustats._statespace.job import as_series_rows
from gpustats._statespace.linear_gaussian import LinearGaussian
from gpustats.smc._records import METHODS, Settings
from gpustats.smc.linear_gaussian import structure_of
from gpustats.smc.model import Model

MAX_PARTICLES = 2**30  # Kernels number the particles of a filter in 32 bits.

AnyModel = LinearGaussian | Model


def require_model(model: Any) -> None:
    if not isinstance(model, AnyModel):
        checks.require_type(model, "model", Model, "an smc.Model or an smc.LinearGaussian")


def work_of(arguments: Arguments) -> Work:
    """How a call is spread over the chunks of its batch."""
    require_model(model := arguments["model"])
    steps = "" if "observation" in arguments else "N"
    covariates = {
        name: steps + "V" * len(own) for name, own in structure_of(model).covariates.shapes.items()
    }
    one_step = {"particles": "PD", "log_weights": "P", "observation": "E"}
    return Work({"observations": "NE", "covariates": covariates, **one_step})


def _by_name(call: Translation) -> None:
    require_model(model := call.arguments["model"])
    narrow(call.arguments, structure_of(model).covariates.shapes)


SERIES = Roles("observations", ("covariates",), records=("model", "after"), after_columns=_by_name)


def generator_for(rng: Rng) -> np.random.Generator:
    """For a search's draws on the host. Each share of a batch has a stream of its own."""
    return np.random.default_rng(int(key_from(rng)) + (share.first_member() << 64))


def as_observations(observations: ArrayLike, model: AnyModel) -> Array:
    require_model(model)
    return as_series_rows(observations, "observations", model.observation_size)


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
    return Settings(structure_of(model), dtype, *options, key_from(rng), math.prod(batch))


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

    def batch_under(self, model: AnyModel) -> Shape:
        if not (own := model.batch_shape):
            return self.batch_shape
        return broadcast_batches(observations=self.batch_shape, model=own)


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
    """The covariates as columns in front of the (..., T, E) observations."""
    shapes = structure_of(model).covariates.shapes
    if not shapes and covariates is None:
        return observations
    columns = columns_of(covariates, shapes, observations.shape[-2])
    return side_by_side(columns | {"the observations": observations}) if columns else observations


def for_one_step(covariates: Any, model: AnyModel) -> Covariates:
    """The covariates of `step`, with an axis of one step."""
    shapes = structure_of(model).covariates.shapes
    if not shapes or not hasattr(covariates, "items"):
        return covariates
    found = {name: as_array(value, name) for name, value in covariates.items() if name in shapes}
    for name, values in found.items():
        if shapes[name]:
            checks.require_trailing(
                values, f"covariates[{name!r}]", shapes[name], "to match shapes"
            )
    return {name: v[(..., None, *[slice(None)] * len(shapes[name]))] for name, v in found.items()}
