"""A model of independent rows, written as a NumPy function."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpustats._compiler.variables import Variables
from gpustats._runtime import checks, display
from gpustats._runtime.arrays import Array, ArrayLike, Shape, to_host
from gpustats._runtime.batch import Parameters, labelled
from gpustats._runtime.covariates import checked_shapes
from gpustats._runtime.joining import joined
from gpustats.infer._outline import Outline


@dataclass(frozen=True, eq=False, init=False)
class Model(Parameters):
    """The distribution of one row of data, or a batch of them that differ in their parameters.

    The function is plain NumPy. It is run here, on stand-ins for numbers, and compiled.

    Parameters
    ----------
    function : function (p) -> distribution, or a tuple with one for each column of y
        It reads the parameters and the row's covariates as ``p.name``.
    parameters : dict of numbers or (...) arrays
        An array has a value for each member of a batch. Fits and chains start from these. They may
        have 512 entries in all.
    covariates : list of str
        The names of what is given for each row.
    shapes : dict of shapes, optional
        Of the parameters and covariates that are vectors or matrices. Those axes come last.

    Examples
    --------
    >>> from gpustats.distributions import Normal
    >>> line = Model(lambda p: Normal(p.slope * p.x, p.sigma), {"slope": 1, "sigma": 1}, ["x"])
    >>> line.replace(slope=[2, 3])[1]
    infer.Model(slope=3, sigma=1)
    """

    _outline: Outline
    _values: Array  # (..., K). Those of a fit are wherever its data was.

    def __init__(
        self,
        function: Callable[[Any], Any],
        parameters: Mapping[str, ArrayLike],
        covariates: Iterable[str] = (),
        *,
        shapes: Mapping[str, int | Shape] | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"function is {function!r}; pass one that returns a distribution.")
        covariates = (covariates,) if isinstance(covariates, str) else tuple(covariates)
        known = checked_shapes(shapes, parameters, covariates)
        variables = Variables({name: known[name] for name in parameters})
        outline = Outline(function, variables, {name: known[name] for name in covariates})
        self.__setstate__({"_outline": outline, "_values": _joined(variables, parameters)})

    def replace(self, /, **parameters: ArrayLike) -> Self:
        """The model with other values of some parameters."""
        variables = self._outline.parameters
        variables.require(parameters, "replace")
        kept = variables.split(to_host(self._values))
        kept |= {name: checks.finite_parameter(own, name) for name, own in parameters.items()}
        return labelled(self._replace(_values=variables.joined(kept)), self._labels)

    @property
    def parameters(self) -> dict[str, Any]:
        """By name, each with the model's batch axes and then its own."""
        return {name: own[()] for name, own in self._outline.parameters.split(self._values).items()}

    @property
    def covariates(self) -> tuple[str, ...]:
        return tuple(self._outline.covariates)

    @property
    def batch_shape(self) -> Shape:
        return self._values.shape[:-1]

    @property
    def failed(self) -> np.ndarray:
        """Which members a fit gave up on. Their parameters are NaN."""
        return np.isnan(to_host(self._values)).any(axis=-1)

    def __repr__(self) -> str:
        return display.record(type(self), self._heading() | self.parameters)

    @classmethod
    def _joined(cls, parts: Sequence[Self]) -> Self:
        return parts[0]._replace(_values=joined([part._values for part in parts]))


def _joined(variables: Variables, parameters: Mapping[str, ArrayLike]) -> Array:
    return variables.joined({n: checks.finite_parameter(own, n) for n, own in parameters.items()})
