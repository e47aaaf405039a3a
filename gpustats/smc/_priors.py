"""The prior of PMMH, as a density over vectors whose entries may be any numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpustats._core import checks
from gpustats._core.arrays import Shape
from gpustats.smc._unconstrained import Interval, constrain, release
from gpustats.smc.distributions import Distribution
from gpustats.smc.model import Model

Priors = Mapping[Any, Distribution]  # by a parameter's name, or by a tuple of names
_DRAWS_FOR_UNITS = 256


class Prior:
    """A discrete parameter is the floor of a continuous one, whose density is a staircase."""

    def __init__(self, priors: Priors, model: Model) -> None:
        checks.require_type(priors, "prior", Mapping, "a dict of distributions by parameter")
        self.names: list[str] = []
        self._groups: list[tuple[Distribution, int | slice]] = []
        self._intervals: list[Interval] = []
        self._discrete: list[bool] = []
        for key, distribution in priors.items():
            checks.require_type(
                distribution, f"prior[{key!r}]", Distribution, "one such as smc.Normal"
            )
            names, first = key if isinstance(key, tuple) else (key,), len(self.names)
            if distribution.batch_shape or (distribution.event_shape or (1,)) != (len(names),):
                raise ValueError(
                    f"prior[{key!r}] is {distribution}; give a parameter one distribution of a "
                    "number, or a tuple of parameters a MultivariateNormal."
                )
            where = slice(first, first + len(names)) if distribution.event_shape else first
            self._groups.append((distribution, where))
            low, high = distribution.support
            self.names += names
            self._intervals += [Interval(low, high + distribution.is_discrete)] * len(names)
            self._discrete += [distribution.is_discrete] * len(names)
        model._require_names(self.names, "prior")
        if not self.names or len(set(self.names)) < len(self.names):
            raise ValueError("prior must name at least one parameter, and each only once.")

    def values(self, free: np.ndarray) -> np.ndarray:
        """The parameters, on the last axis."""
        values = constrain(self._intervals, free)
        return np.where(self._discrete, np.floor(values), values)

    def release(self, values: np.ndarray) -> np.ndarray:
        return release(self._intervals, values + 0.5 * np.array(self._discrete))

    def log_density(self, free: np.ndarray) -> np.ndarray:
        """Up to a constant. It is -inf where a value has rounded to a point of infinite density."""
        values = self.values(free)
        total = sum(each.logpdf(values[..., where]) for each, where in self._groups)
        total += sum(each.log_slope(free[..., k]) for k, each in enumerate(self._intervals))
        return np.where(np.isfinite(total) & np.isfinite(values).all(axis=-1), total, -np.inf)

    def units(self, rng: np.random.Generator) -> np.ndarray:
        """A length for each free coordinate. A logarithm or a logit has no units, so its is 1. Any
        other takes the prior's interquartile range."""
        low, high = np.quantile(self.sample((_DRAWS_FOR_UNITS,), rng), [0.25, 0.75], axis=0)
        return np.where(np.isinf(self._intervals).all(axis=1), high - low, 1)

    def sample(self, shape: Shape, rng: np.random.Generator) -> np.ndarray:
        """Free vectors, kept from the ends of their intervals."""
        values = np.empty((*shape, len(self.names)))
        for distribution, where in self._groups:
            values[..., where] = distribution.sample(shape, rng=rng)
        return np.nan_to_num(self.release(values), posinf=20, neginf=-20)
