"""A linear-Gaussian model whose matrices are a function of named parameters."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpustats._compiler.variables import Variables
from gpustats._runtime import checks, display
from gpustats._runtime.arrays import ArrayLike, Shape
from gpustats._runtime.batch import Parameters, labelled
from gpustats._runtime.covariates import checked_shapes
from gpustats._statespace.sources import Source
from gpustats._statespace.system import System
from gpustats.kalman import _validity
from gpustats.kalman._forms import Custom, Form, Outline
from gpustats.kalman._ranges import ANY, VARIANCE, Between


@dataclass(frozen=True, eq=False, init=False)
class Model(Parameters):
    """A state-space model of your own, or a batch of them that differ in their parameters.

    `arima` and `structural` make the usual ones. The function is plain NumPy about one series. It
    is run here, on stand-ins for numbers, and the kernels skip the zeros that it leaves.

    Parameters
    ----------
    function : function (p) -> System
        It reads the parameters and covariates as ``p.name``.
    parameters : dict of numbers or (...) arrays
        An array has a value for each member of a batch. A fit starts from these.
    covariates : list of str
        The names of numbers that are given for each step. Matrices that use them vary in time, and
        row t of a covariate leads into step t.
    shapes : dict of shapes, optional
        Of the parameters and covariates that are vectors or matrices. Those axes come last.
    bounds : dict of (lower, upper), optional
        A fit keeps a parameter within these numbers, and may end on one. A parameter that stands on
        a covariance's diagonal is kept from falling below 0 anyway.

    Examples
    --------
    >>> def noisy_ar(p):
    ...     return System(p.memory, p.shock, 1, p.noise)
    >>> model = Model(noisy_ar, {"memory": 0.5, "shock": 1, "noise": 1}, bounds={"memory": (-1, 1)})
    >>> model.replace(memory=[0.7, 0.9])[1]
    kalman.Model(memory=0.9, shock=1, noise=1)
    """

    _outline: Outline
    _values: np.ndarray  # (..., K)

    def __init__(
        self,
        function: Callable[[Any], System],
        parameters: Mapping[str, ArrayLike] | None = None,
        *,
        covariates: Iterable[str] = (),
        shapes: Mapping[str, int | Shape] | None = None,
        bounds: Mapping[str, tuple[float, float]] | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"function is {function!r}; pass one that returns a kalman.System.")
        parameters = {} if parameters is None else parameters
        covariates = (covariates,) if isinstance(covariates, str) else tuple(covariates)
        known = checked_shapes(shapes, parameters, covariates)
        if "coefficients" in known:
            raise ValueError("The name 'coefficients' is kept for those of predictors.")
        ranges = _checked_bounds(bounds, parameters)

        def outline_with(ranges: Mapping[str, Between]) -> Outline:
            own = tuple((name, (known[name], ranges.get(name, ANY))) for name in parameters)
            return Outline(Custom(function, own, tuple((n, known[n]) for n in covariates)))

        ranges = dict.fromkeys(_validity.variances_of(outline_with({})), VARIANCE) | ranges
        vars(self).update(vars(self._checked(outline_with(ranges), parameters)))

    @classmethod
    def _checked(cls, outline: Outline, parameters: Mapping[str, ArrayLike]) -> Self:
        found = {name: checks.finite_parameter(value, name) for name, value in parameters.items()}
        model = cls._unchecked(_outline=outline, _values=outline.variables.joined(found))
        _validity.require_valid(outline, model._values, found)
        return model

    @classmethod
    def _of(cls, form: Form, **values: float) -> Self:
        """With those values, and else zeros."""
        own = {n: np.full(shape, values.get(n, 0.0)) for n, (shape, _) in form.parameters.items()}
        return cls._checked(Outline(form), own)

    def replace(self, /, **parameters: ArrayLike) -> Self:
        """The model with other values of some parameters. A number serves for a vector of one.

        `coefficients` adds a regression on predictors: (..., P), or (..., E, P) for E channels.
        """
        outline, n_axes = self._outline, 1 + (self.observation_size > 1)
        for name, value in parameters.items():
            if np.isscalar(value) and outline.variables.shapes.get(name, (1,)) == (1,):
                parameters[name] = [value]
        if "coefficients" in parameters:
            own = checks.finite_parameter(
                parameters["coefficients"], "coefficients", *"EP"[-n_axes:]
            )
            outline = self._outline_with(own.shape[-1])
        outline.variables.require(parameters, "replace")
        return labelled(self._checked(outline, self.parameters | parameters), self._labels)

    @property
    def parameters(self) -> dict[str, Any]:
        """By name, each with the model's batch axes and then its own."""
        return {name: own[()] for name, own in self._outline.variables.split(self._values).items()}

    @property
    def covariates(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self._outline.form.covariates)

    @property
    def batch_shape(self) -> Shape:
        return self._values.shape[:-1]

    @property
    def state_size(self) -> int:
        return self._outline.program().layout.n_shown

    @property
    def state_names(self) -> tuple[str, ...] | None:
        return self._outline.program().state_names

    @property
    def observation_size(self) -> int:
        return self._outline.program().layout.n_channels

    @property
    def failed(self) -> np.ndarray:
        """Which members a fit gave up on. Their parameters are NaN."""
        return np.isnan(self._values).any(axis=-1)

    def __repr__(self) -> str:
        form = self._outline.form
        orders = {n: own for n in ("order", "seasonal_order") if any(own := getattr(form, n, ()))}
        shown = {name: own for name, own in self.parameters.items() if np.size(own)}
        return display.record(type(self), self._heading() | orders | shown)

    def __getitem__(self, index: Any) -> Self:
        values = Parameters.__getitem__(self._replace(_outline=None), index)._values
        return self._replace(_values=values)._labelled_as(self, index)

    @classmethod
    def _joined(cls, parts: Any) -> Self:
        return parts[0]._replace(_values=np.concatenate([part._values for part in parts]))

    @property
    def _source(self) -> Source:
        points = self._values.reshape(math.prod(self.batch_shape), self._values.shape[-1])
        return Source(self, self._outline.program(), points)

    def _outline_with(self, n_predictors: int) -> Outline:
        channels = (self.observation_size,) * (self.observation_size > 1)
        return Outline(self._outline.form, (*channels, n_predictors) if n_predictors else ())


def _checked_bounds(bounds: Any, parameters: Mapping[str, Any]) -> dict[str, Between]:
    bounds, found = {} if bounds is None else bounds, {}
    checks.require_type(bounds, "bounds", Mapping, "a dict of (lower, upper) by name")
    Variables(dict.fromkeys(parameters, ())).require(bounds, "bounds")
    for name, given in bounds.items():
        ends = np.array(given, float)
        if ends.shape != (2,) or not ends[0] < ends[1]:
            raise ValueError(
                f"bounds[{name!r}] is {given!r}; pass (lower, upper), with lower < upper. Either "
                "may be infinite."
            )
        found[name] = Between(*ends.tolist())
    return found
