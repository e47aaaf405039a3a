"""A sampler's prior, as a density over vectors whose entries may be any numbers."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpustats._compiler.variables import Variables
from gpustats._fitting.intervals import Interval, constrain, release
from gpustats._runtime import checks
from gpustats._runtime.arrays import Shape
from gpustats.distributions import Distribution

Priors = Mapping[Any, Distribution]  # by a parameter's name, or by a tuple of names
_DRAWS_FOR_UNITS = 256


def shape_under(distribution: Distribution, shapes: list[Shape], label: str) -> Shape:
    """That of the values for which a prior stands, if it is for parameters of those shapes."""
    event = distribution.event_shape
    is_joint = len(shapes) != 1 or (event and not shapes[0])
    shape = (sum(map(math.prod, shapes)),) if is_joint else shapes[0]
    own = distribution.batch_shape + event
    fits = len(own) <= len(shape) and own == shape[len(shape) - len(own) :]
    if not fits or (is_joint and not event):
        raise ValueError(
            f"{label} is {distribution}; give a parameter one distribution of a number or of "
            "its own shape, or a tuple of parameters a MultivariateNormal."
        )
    return shape


class Prior:
    """A discrete parameter is the floor of a continuous one, whose density is a staircase."""

    def __init__(self, priors: Priors, shapes_of: Callable[[list[str], str], Variables]) -> None:
        """`shapes_of` checks the parameters that an argument names, and gives their shapes."""
        checks.require_type(priors, "prior", Mapping, "a dict of distributions by parameter")
        keys = [key if isinstance(key, tuple) else (key,) for key in priors]
        self.variables = shapes_of([name for names in keys for name in names], "prior")
        self._groups: list[tuple[Distribution, slice, Shape]] = []
        self._intervals: list[Interval] = []
        self._discrete: list[bool] = []
        for (key, distribution), names in zip(priors.items(), keys, strict=True):
            label = f"prior[{key!r}]"
            checks.require_type(distribution, label, Distribution, "one such as smc.Normal")
            shape = shape_under(distribution, [self.variables.shapes[n] for n in names], label)
            first, last = (self.variables.places[name] for name in (names[0], names[-1]))
            self._groups.append((distribution, slice(first.start, last.stop), shape))
            low, high = (np.broadcast_to(end, shape).ravel() for end in distribution.support)
            self._intervals += map(Interval, low, high + distribution.is_discrete)
            self._discrete += [distribution.is_discrete] * len(low)

    def values(self, free: np.ndarray) -> np.ndarray:
        """The parameters, on the last axis."""
        values = constrain(self._intervals, free)
        return np.where(self._discrete, np.floor(values), values)

    def release(self, values: np.ndarray) -> np.ndarray:
        return release(self._intervals, values + 0.5 * np.array(self._discrete))

    def log_density(self, free: np.ndarray) -> np.ndarray:
        """Up to a constant. It is -inf where a value has rounded to a point of infinite density."""
        values, batch = self.values(free), free.shape[:-1]
        total = sum(
            each.logpdf(values[..., places].reshape(batch + shape)).sum(
                axis=tuple(range(len(each.event_shape) - len(shape), 0))
            )
            for each, places, shape in self._groups
        )
        total += sum(each.log_slope(free[..., k]) for k, each in enumerate(self._intervals))
        return np.where(np.isfinite(total) & np.isfinite(values).all(axis=-1), total, -np.inf)

    def units(self, rng: np.random.Generator) -> np.ndarray:
        """A length for each free coordinate. A logarithm or a logit has no units, so its is 1. Any
        other takes the prior's interquartile range."""
        low, high = np.quantile(self.sample((_DRAWS_FOR_UNITS,), rng), [0.25, 0.75], axis=0)
        return np.where(np.isinf(self._intervals).all(axis=1), high - low, 1)

    def sample(self, shape: Shape, rng: np.random.Generator) -> np.ndarray:
        """Free vectors, kept from the ends of their intervals."""
        values = np.empty((*shape, self.variables.size))
        for distribution, places, own in self._groups:
            size = shape + own[: len(own) - len(distribution.event_shape)]
            values[..., places] = distribution.sample(size, rng=rng).reshape(
                values[..., places].shape
            )
        return np.nan_to_num(self.release(values), posinf=20, neginf=-20)
