"""The arguments that the functions of `smc` share."""

from typing import Any

from gpustats._core import checks
from gpustats._core.arrays import Array, ArrayLike, as_array, as_rows
from gpustats._core.call import Backends
from gpustats.smc.model import LinearGaussian

BACKENDS = Backends("gpustats.smc")

MAX_PARTICLES = 2**30  # Kernels number the particles of a filter in 32 bits.


def require_model(model: Any) -> None:
    checks.require_type(model, "model", LinearGaussian, "an smc.LinearGaussian")


def as_observations(observations: ArrayLike, model: LinearGaussian) -> Array:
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
