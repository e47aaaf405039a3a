"""Conjugate priors for EM, as imaginary data, and the other options of an M-step."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np

from gpustats._runtime import checks, display
from gpustats._runtime.arrays import ArrayLike, Shape

# With less weight than this many rows, a parameter keeps its value.
UNVISITED = 1e-8


@dataclass(frozen=True, eq=False, kw_only=True)
class Prior:
    """Imaginary data that is added to the expected counts, so that EM seeks a posterior mode.

    Each is a number, or an array that broadcasts to the parameter of one model.

    Parameters
    ----------
    initial, transition, probabilities, weights : array
        Counts for those parameters: a Dirichlet prior's concentrations less 1, so at least -1. A
        probability of zero stays zero.
    means, means_weight : array
        Each Gaussian's mean is drawn towards `means`, as by `means_weight` rows there.
    scatter, scatter_weight : array
        Added to each covariance's sum of squares, and to its number of rows. `scatter` is shaped
        like the covariances, but a number goes on the diagonal.
    events, exposure : array
        Added to each Poisson rate's sum of counts, and to its number of rows.

    Examples
    --------
    >>> sticky = Prior(transition=1 + 10 * np.eye(3))
    """

    initial: ArrayLike = 0.0
    transition: ArrayLike = 0.0
    probabilities: ArrayLike = 0.0
    weights: ArrayLike = 0.0
    means: ArrayLike = 0.0
    means_weight: ArrayLike = 0.0
    scatter: ArrayLike = 0.0
    scatter_weight: ArrayLike = 0.0
    events: ArrayLike = 0.0
    exposure: ArrayLike = 0.0

    def __post_init__(self) -> None:
        counts = "initial", "transition", "probabilities", "weights"
        least = dict.fromkeys(counts, -1.0) | dict.fromkeys(("means", "scatter"), -np.inf)
        for field in fields(self):
            name, low = f"prior.{field.name}", least.get(field.name, 0.0)
            values = checks.finite_parameter(getattr(self, field.name), name)
            checks.reject(values < low, values, name, f"it must be at least {low:g}.")
            values.flags.writeable = False
            object.__setattr__(self, field.name, values)

    def __repr__(self) -> str:
        return display.record(type(self), {k: v for k, v in vars(self).items() if np.any(v)})

    def _for(self, name: str, shape: Shape) -> np.ndarray:
        if not (values := getattr(self, name)).ndim:
            return values
        sizes = zip(values.shape[::-1], shape[::-1], strict=False)
        if values.ndim > len(shape) or any(own not in (1, size) for own, size in sizes):
            raise ValueError(
                f"prior.{name} has shape {values.shape}; it must broadcast to {shape}."
            )
        return values


NO_PRIOR = Prior()


class Update(NamedTuple):
    """The options of an M-step."""

    fixed: frozenset[str]
    prior: Prior
    variance_floor: float | None = None  # of the data's variance; None for the default
    least_variance: float = 0.0  # in the data's units
