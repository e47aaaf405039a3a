"""What a model is apart from its numbers: its parameters' names, its matrices and its starts."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from gpustats._compiler.values import as_traced_array
from gpustats._compiler.variables import Variables
from gpustats._runtime.arrays import Shape
from gpustats._statespace.program import Program
from gpustats._statespace.system import System
from gpustats.kalman._ranges import ANY, VARIANCE, Range
from gpustats.kalman._summary import Summary

Start = dict[str, Any]  # values by name, for one member or with a first axis of members


class Form:
    """A frozen dataclass that is equal for models which share their compiled code."""

    covariates: tuple[tuple[str, Shape], ...] = ()

    @property
    def n_starts(self) -> int:
        """How many of the likeliest of its starts climb by default."""
        return 4

    @property
    def parameters(self) -> Mapping[str, tuple[Shape, Range]]:
        raise NotImplementedError

    @property
    def differences(self) -> tuple[int, ...]:
        """The lags of the differences that make its series stationary."""
        return ()

    @property
    def has_mean(self) -> bool:
        """Whether those differences may have a mean other than zero."""
        return True

    @property
    def lags(self) -> tuple[int, ...]:
        """Those at which its starts need an autocorrelation."""
        return ()

    def system(self, p: Any) -> System:
        raise NotImplementedError

    def starts(self, summary: Summary, given: Start) -> list[Start]:
        """Where a fit may begin. What one of them leaves out stays as it is `given`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Custom(Form):
    function: Callable[[Any], System]
    own: tuple[tuple[str, tuple[Shape, Range]], ...]
    covariates: tuple[tuple[str, Shape], ...] = ()

    @property
    def parameters(self) -> Mapping[str, tuple[Shape, Range]]:
        return dict(self.own)

    def system(self, p: Any) -> System:
        return self.function(p)

    def starts(self, summary: Summary, given: Start) -> list[Start]:
        """The given values, with those that only size the covariances resized for the data: as
        variances, deviations or their logs. In some, all but one are much smaller."""
        outline = Outline(self)
        places, inside = outline.variables.places, outline.program().only_in_covariances
        sizes = [
            name
            for name, (_, own) in self.own
            if own in (ANY, VARIANCE) and inside >= {*range(places[name].start, places[name].stop)}
        ]

        def resized(name: str, variance: np.ndarray, power: float, as_log: bool) -> np.ndarray:
            own = given[name].T
            if as_log:
                return (0 * own + power * np.log(variance)).T
            largest = abs(own).reshape(-1, len(variance)).max(axis=0)
            return (own * variance**power / np.where(largest > 0, largest, 1)).T

        shares = [dict.fromkeys(sizes, share) for share in 10.0 ** np.arange(-6, 1)]
        for share in (1e-4, 1e-2) if len(sizes) > 1 else ():
            shares += [dict.fromkeys(sizes, share) | {name: 1} for name in sizes]
        may_be_logs = any(self.parameters[name][1] == ANY for name in sizes)
        spread = summary.variance.mean(axis=1)
        return [
            {name: resized(name, share * spread, power, as_log) for name, share in own.items()}
            for as_log in (False, True)[: 1 + may_be_logs]
            for power in (1, 0.5)
            for own in shares
            if sizes
        ]


class Outline(NamedTuple):
    """A form with a regression added to its observations. `coefficients` is their shape, if any."""

    form: Form
    coefficients: Shape = ()

    @property
    def ranges(self) -> dict[str, Range]:
        own = {name: own for name, (_, own) in self.form.parameters.items()}
        return own | ({"coefficients": ANY} if self.coefficients else {})

    @property
    def variables(self) -> Variables:
        return _variables(self)

    @property
    def n_predictors(self) -> int:
        return self.coefficients[-1] if self.coefficients else 0

    def program(self, free: tuple[str, ...] = ()) -> Program:
        """Its points hold free numbers for the parameters that are `free`, and else values."""
        return _program(self, free)

    def constrained(self, points: np.ndarray, free: tuple[str, ...]) -> np.ndarray:
        """The values at such points."""
        entries = self._constrained([*np.moveaxis(points, -1, 0)], free)
        return np.stack(entries, axis=-1) if entries else points

    def released(self, values: np.ndarray, free: tuple[str, ...]) -> np.ndarray:
        points = values.copy()
        for name in free:
            place = self.variables.places[name]
            points[..., place] = self.ranges[name].release(values[..., place])
        return points

    def _constrained(self, entries: list[Any], free: tuple[str, ...]) -> list[Any]:
        entries = list(entries)
        for name in free:
            place = self.variables.places[name]
            entries[place] = self.ranges[name].constrain(entries[place])
        return entries


@functools.lru_cache(maxsize=512)
def _variables(outline: Outline) -> Variables:
    shapes = {name: shape for name, (shape, _) in outline.form.parameters.items()}
    return Variables(
        shapes | ({"coefficients": outline.coefficients} if outline.coefficients else {})
    )


@functools.lru_cache(maxsize=512)
def _program(outline: Outline, free: tuple[str, ...]) -> Program:
    covariates = Variables(dict(outline.form.covariates))

    def build(parameters: list[Any], columns: list[Any]) -> System:
        named = outline.variables.traced(outline._constrained(parameters, free))
        coefficients = named.pop("coefficients") if outline.coefficients else None
        p = SimpleNamespace(**named, **covariates.traced(columns[: covariates.size]))
        system = outline.form.system(p)
        if coefficients is None:
            return system
        effect = coefficients @ as_traced_array(columns[covariates.size :])
        return replace(system, observation_intercept=effect + system.observation_intercept)

    return Program(build, outline.variables.size, covariates.size + outline.n_predictors)
