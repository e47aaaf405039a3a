"""The user's log density: calling it, checking what it returns, and saying where it failed."""

import math
from collections.abc import Callable

import numpy as np

from gpustats._reparameterised._backend import Call
from gpustats._runtime import checks
from gpustats._runtime.arrays import Array, ArrayLike, Shape, as_array, to_host

LogDensity = Callable[[Array], tuple[ArrayLike, ArrayLike]]


class Target:
    """Its arrays have the batch on one axis, and are on the back end unless a method says not."""

    is_truncated = False  # The result is the Gaussian's own parameters.

    def __init__(
        self, call: Call, function: LogDensity, batch_shape: Shape, dtype: np.dtype
    ) -> None:
        self._call, self._function, self._batch_shape = call, function, batch_shape
        self._dtype, self._first_fault = dtype, ""

    def __call__(self, z: Array) -> tuple[Array, Array]:
        """The values and gradients at z, (..., members, D)."""
        shape = (math.prod(z.shape[:-2]), *self._batch_shape, z.shape[-1])
        returned = self._function(self._call.give_as_it_is(z.reshape(shape)))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError("log_density must return a pair: the values, and their gradients.")
        values = as_array(returned[0], "The first result of log_density")
        gradients = as_array(returned[1], "The second result of log_density")
        if values.shape != shape[:-1] or gradients.shape != shape:
            raise ValueError(
                f"For points of shape {shape}, log_density returned shapes {values.shape} and "
                f"{gradients.shape}; they must be {shape[:-1]} and {shape}."
            )
        values, gradients = (self._call.put(array, z.dtype) for array in (values, gradients))
        return values.reshape(z.shape[:-1]), gradients.reshape(z.shape)

    def rounded(self, z: np.ndarray) -> np.ndarray:
        """Points on the host as the function would get them, in float64."""
        return z.astype(self._dtype).astype(float)

    def on_host(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The values and gradients at points on the host, in float64."""
        values, gradients = self(self._call.put(z, self._dtype))
        return to_host(values).astype(float), to_host(gradients).astype(float)

    def note_fault(self, when: str, member: int, z: Array, values: Array, gradients: Array) -> None:
        """Remember where the first member to fail did so."""
        if self._first_fault:
            return
        z, gradients = (to_host(a[..., member, :]).reshape(-1, a.shape[-1]) for a in (z, gradients))
        values = to_host(values[..., member]).reshape(-1)
        if found := checks.first_index(~np.isfinite(z).all(axis=1) | (abs(z) > 1e30).any(axis=1)):
            what = "the draws had grown without bound. Is the density proper?"
        elif found := checks.first_index(~np.isfinite(values)):
            what = (
                f"log_density is {values[found]}. It must be finite everywhere: transform a "
                "constrained parameter, such as a scale to its logarithm."
            )
        elif found := checks.first_index(~np.isfinite(gradients).all(axis=1)):
            what = f"the gradient of log_density is {_shown(gradients[found])}. It must be finite."
        else:
            found, what = (0,), "the step overflows. Start nearer, or with another scale."
        alone = np.arange(math.prod(self._batch_shape)).reshape(self._batch_shape) == member
        self._first_fault = f"{when}{checks.for_members(alone)}, at z = {_shown(z[found])}, {what}"

    def report(self, failed: np.ndarray) -> None:
        checks.report_failures(failed, "The fit stopped", self._first_fault)


def _shown(point: np.ndarray) -> str:
    return np.array2string(point, separator=", ", threshold=12, max_line_width=1000)
