"""A state-space model that the user writes as NumPy functions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from gpustats._compiler.variables import Variables
from gpustats._runtime import checks, display
from gpustats._runtime.arrays import FLOAT32, ArrayLike, Shape
from gpustats._runtime.batch import Parameters, labelled
from gpustats._runtime.covariates import checked_shapes
from gpustats.smc._tracing.program import Functions, Program


@dataclass(frozen=True, eq=False, init=False)
class Model(Parameters):
    """A state-space model of your own, or a batch of them that differ in their parameters.

    The functions are plain NumPy about one particle. They are run here, on stand-ins for numbers,
    and both back ends repeat what they did. The initial state precedes the first observation,
    t = 0, by one transition.

    Parameters
    ----------
    initial : function (rng, p) -> state
        A state is a number, an array, or a tuple of those, which may be a named one.
        `rng` has the usual methods of `numpy.random.Generator`, and ``draw(distribution)``.
    transition : function (state, rng, p, t) -> state
    observe : function (state, p, t) -> a distribution, or a tuple of them
    parameters : dict of numbers or (...) arrays
        The functions read them as ``p.name``. An array has a value for each member of a batch.
    covariates : list of str
        The names of numbers that are given for each step, and also read as ``p.name``.
    shapes : dict of shapes, optional
        Of the parameters and covariates that are vectors or matrices. Those axes come last.
    transition_logpdf : function (new_state, state, p, t) -> number, optional
        The log density of `transition`, for backward sampling and for a proposal.
    proposal : function (state, y, p, t) -> a distribution, or a tuple of them, optional
        Of the new state, given its observation `y`. Filters then draw from it, except where a
        channel of `y` is missing.

    Examples
    --------
    >>> from gpustats.smc import Poisson
    >>> model = Model(
    ...     initial=lambda rng, p: rng.normal(),
    ...     transition=lambda x, rng, p, t: rng.normal(p.memory * x, 0.3),
    ...     observe=lambda x, p, t: Poisson(np.exp(x)),
    ...     parameters={"memory": 0.9},
    ... )
    >>> model.replace(memory=[0.5, 0.7, 0.9])[0]
    smc.Model(memory=0.5)
    """

    _structure: Program
    _values: np.ndarray  # (..., K)

    def __init__(
        self,
        initial: Callable[..., Any],
        transition: Callable[..., Any],
        observe: Callable[..., Any],
        parameters: Mapping[str, ArrayLike] | None = None,
        *,
        covariates: Iterable[str] = (),
        shapes: Mapping[str, int | Shape] | None = None,
        transition_logpdf: Callable[..., Any] | None = None,
        proposal: Callable[..., Any] | None = None,
    ) -> None:
        functions = Functions(initial, transition, observe, transition_logpdf, proposal)
        for name, function in functions._asdict().items():
            if not callable(function) and (function is not None or name in Functions._fields[:3]):
                raise TypeError(f"{name} is {function!r}; pass a function.")
        if proposal and not transition_logpdf:
            raise ValueError("A proposal needs transition_logpdf, to weigh what it proposes.")
        parameters = {} if parameters is None else parameters
        covariates = (covariates,) if isinstance(covariates, str) else tuple(covariates)
        shapes = checked_shapes(shapes, parameters, covariates)
        of_members, of_steps = (
            Variables({name: shapes[name] for name in own}) for own in (parameters, covariates)
        )
        values = of_members.joined(
            {n: checks.finite_parameter(v, n) for n, v in parameters.items()}
        )
        self.__setstate__(
            {"_structure": Program(functions, of_members, of_steps), "_values": values}
        )

    def replace(self, /, **parameters: ArrayLike) -> Self:
        """The model with other values of some parameters. This traces and compiles nothing."""
        for name in parameters:
            self._require_name(name, "replace", self._structure.parameters.names)
        changed = {name: checks.finite_parameter(value, name) for name, value in parameters.items()}
        return labelled(self._with_values(self.parameters | changed), self._labels)

    @property
    def parameters(self) -> dict[str, Any]:
        """By name, each with the model's batch axes and then its own."""
        return {
            name: own[()] for name, own in self._structure.parameters.split(self._values).items()
        }

    @property
    def covariates(self) -> tuple[str, ...]:
        return self._structure.covariates.names

    @property
    def shapes(self) -> dict[str, Shape]:
        """Of the parameters and covariates that are not single numbers."""
        every = self._structure.parameters.shapes | self._structure.covariates.shapes
        return {name: shape for name, shape in every.items() if shape}

    @property
    def source(self) -> str:
        """The CUDA code that was written from the functions."""
        return self._structure.source

    @property
    def batch_shape(self) -> Shape:
        return self._values.shape[:-1]

    @property
    def state_size(self) -> int:
        return self._structure.state_size

    @property
    def state_names(self) -> tuple[str, ...] | None:
        return self._structure.state_names

    @property
    def observation_size(self) -> int:
        return self._structure.observation_size

    def __repr__(self) -> str:
        shown = self._heading() | self.parameters
        return display.record(type(self), shown)

    def __reduce__(self) -> tuple[Any, ...]:
        options: dict[str, Any] = self._structure.functions._asdict() | {
            "covariates": self.covariates
        }
        make = partial(Model, **options, parameters=self.parameters, shapes=self.shapes)
        return make, (), {"_labels": self._labels}

    @property
    def _has_density(self) -> bool:
        return self._structure.density is not None

    def _limits(self, dtype: np.dtype) -> np.ndarray:
        """How large each entry of the state can be whatever its spread."""
        limits = np.where(self._structure.noisy, 0.0 if dtype == FLOAT32 else np.inf, np.inf)
        limits[list(self._structure.counts)] += 2**24
        return np.broadcast_to(limits, self.batch_shape + limits.shape)

    def _with_values(self, parameters: Mapping[str, ArrayLike]) -> Self:
        """From an unchecked value for every parameter."""
        return self._replace(_values=self._structure.parameters.joined(parameters))

    def _entries(self, labels: Sequence[str]) -> np.ndarray:
        """(..., labels): single numbers of the parameters, by labels such as "mu" and "w[2]"."""
        return self._values[..., [self._structure.parameters.labels.index(own) for own in labels]]

    def _with_entries(self, labels: Sequence[str], entries: np.ndarray) -> Self:
        batch = np.broadcast_shapes(self.batch_shape, entries.shape[:-1])
        values = np.broadcast_to(self._values, batch + self._values.shape[-1:]).copy()
        values[..., [self._structure.parameters.labels.index(own) for own in labels]] = entries
        return self._replace(_values=values)

    def _shapes_of(self, names: Iterable[str], where: str) -> Variables:
        """Of the parameters that the argument `where` names. One entry counts as a number."""
        known = self._structure.parameters
        for name in (names := list(names)):
            self._require_name(name, where, known.names + known.labels)
        chosen = Variables({name: known.shapes.get(name, ()) for name in names})
        if not names or len(names) > len(chosen.names) or len({*chosen.labels}) < chosen.size:
            raise ValueError(f"{where} must name at least one parameter, and each only once.")
        return chosen

    def _require_name(self, name: str, where: str, allowed: tuple[str, ...]) -> None:
        if name not in allowed:
            known = ", ".join(self._structure.parameters.names) or "none"
            raise ValueError(f"{where} names {name!r}, but the model's parameters are {known}.")
