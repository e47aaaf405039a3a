"""State-space models."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from gpustats._core import checks, display
from gpustats._core.arrays import FLOAT32, ArrayLike, Shape, as_parameter
from gpustats._core.batch import Parameters, broadcast_batches
from gpustats._gaussian.factors import as_covariances, diagonal
from gpustats.smc import _linear_gaussian
from gpustats.smc._records import Form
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
        A state is a tuple of numbers, which may be a named one; or one number; or a vector.
        `rng` has the usual methods of `numpy.random.Generator`, and ``draw(distribution)``.
    transition : function (state, rng, p, t) -> state
    observe : function (state, p, t) -> a distribution, or a tuple of them
    parameters : dict of numbers or (...) arrays
        The functions read them as ``p.name``. An array has a value for each member of a batch.
    covariates : list of str
        The names of numbers that are given for each step, and also read as ``p.name``.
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

    _form: Program
    _values: np.ndarray  # (..., K)

    def __init__(
        self,
        initial: Callable[..., Any],
        transition: Callable[..., Any],
        observe: Callable[..., Any],
        parameters: Mapping[str, ArrayLike] | None = None,
        *,
        covariates: Iterable[str] = (),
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
        checks.require_type(parameters, "parameters", Mapping, "a dict of values by name")
        covariates = (covariates,) if isinstance(covariates, str) else tuple(covariates)
        for name in (names := [*parameters, *covariates]):
            if not isinstance(name, str) or not name.isidentifier() or names.count(name) > 1:
                raise ValueError(
                    f"{name!r} cannot name a parameter or covariate; use each Python name once."
                )
        values = _stacked(
            {name: checks.finite_parameter(v, name) for name, v in parameters.items()}
        )
        self.__setstate__(
            {"_form": Program(functions, tuple(parameters), covariates), "_values": values}
        )

    def replace(self, /, **parameters: ArrayLike) -> Self:
        """The model with other values of some parameters. This traces and compiles nothing."""
        self._require_names(parameters, "replace")
        return self._with_values({n: checks.finite_parameter(v, n) for n, v in parameters.items()})

    @property
    def parameters(self) -> dict[str, Any]:
        """By name, each of the model's batch shape."""
        return {name: self._values[..., k][()] for k, name in enumerate(self._form.parameters)}

    @property
    def covariates(self) -> tuple[str, ...]:
        return self._form.covariates

    @property
    def source(self) -> str:
        """The CUDA code that was written from the functions."""
        return self._form.source

    @property
    def batch_shape(self) -> Shape:
        return self._values.shape[:-1]

    @property
    def state_size(self) -> int:
        return self._form.state_size

    @property
    def state_names(self) -> tuple[str, ...] | None:
        return self._form.state_names

    @property
    def observation_size(self) -> int:
        return self._form.observation_size

    def __repr__(self) -> str:
        shown = {"batch_shape": self.batch_shape or None} | self.parameters
        return display.record(type(self), shown)

    def __reduce__(self) -> tuple[Any, ...]:
        options: dict[str, Any] = self._form.functions._asdict() | {"covariates": self.covariates}
        return partial(Model, **options, parameters=self.parameters), ()

    @property
    def _has_density(self) -> bool:
        return self._form.density is not None

    def _limits(self, dtype: np.dtype) -> np.ndarray:
        """How large each entry of the state can be whatever its spread; see Form.resolution."""
        limits = np.where(self._form.noisy, 0.0 if dtype == FLOAT32 else np.inf, np.inf)
        limits[list(self._form.counts)] += 2**24
        return np.broadcast_to(limits, self.batch_shape + limits.shape)

    def _with_values(self, parameters: Mapping[str, ArrayLike]) -> Self:
        return self._replace(_values=_stacked(self.parameters | dict(parameters)))

    def _with_all_values(self, parameters: Mapping[str, ArrayLike]) -> Self:
        return self._replace(_values=_stacked({n: parameters[n] for n in self._form.parameters}))

    def _require_names(self, names: Iterable[str], where: str) -> None:
        for name in names:
            if name not in self._form.parameters:
                known = ", ".join(self._form.parameters) or "none"
                raise ValueError(f"{where} names {name!r}, but the model's parameters are {known}.")


def _stacked(parameters: Mapping[str, ArrayLike]) -> np.ndarray:
    batch = broadcast_batches(**{name: np.shape(value) for name, value in parameters.items()})
    values = np.empty((*batch, len(parameters)))
    for k, value in enumerate(parameters.values()):
        values[..., k] = value
    return values


@dataclass(frozen=True, eq=False, init=False)
class LinearGaussian(Parameters):
    """``x[t] = A x[t - 1] + N(0, Q)``, observed as ``y[t] = C x[t] + N(0, R)``; or a batch of such.

    The initial state precedes the first observation, t = 0, by one transition. The parameters are
    copied, checked, broadcast to one batch shape, and kept as read-only float64 NumPy arrays.
    A plain number stands for a 1 x 1 matrix or a mean of one entry.

    Parameters
    ----------
    transition_matrix : (..., D, D) array
    process_covariance : (..., D, D) array
        Positive semidefinite.
    observation_matrix : (..., E, D) array
    observation_covariance : (..., E, E) array
        Positive definite.
    initial_mean : (..., D) array
    initial_covariance : (..., D, D) array
        Positive semidefinite.

    Examples
    --------
    >>> random_walk = LinearGaussian(1, 1, 1, 1, initial_mean=0, initial_covariance=0)
    >>> random_walk.state_size, random_walk.observation_size
    (1, 1)
    """

    transition_matrix: np.ndarray
    process_covariance: np.ndarray
    observation_matrix: np.ndarray
    observation_covariance: np.ndarray
    initial_mean: np.ndarray
    initial_covariance: np.ndarray

    state_names = None

    def __init__(
        self,
        transition_matrix: ArrayLike,
        process_covariance: ArrayLike,
        observation_matrix: ArrayLike,
        observation_covariance: ArrayLike,
        initial_mean: ArrayLike,
        initial_covariance: ArrayLike,
    ) -> None:
        observing = _parameter(observation_matrix, "observation_matrix", "E", "D")
        n_observed, n_states = observing.shape[-2:]
        reason = f"to match observation_matrix, which is {n_observed} x {n_states}"
        moving = _parameter(transition_matrix, "transition_matrix", "D", "D")
        checks.require_trailing(moving, "transition_matrix", (n_states, n_states), reason)
        mean = _parameter(initial_mean, "initial_mean", "D")
        checks.require_trailing(mean, "initial_mean", (n_states,), reason)

        def covariance(
            value: ArrayLike, name: str, size: int, semi: bool
        ) -> tuple[np.ndarray, int]:
            matrices = _parameter(value, name, str(size), str(size))
            return as_covariances(matrices, name, size, reason, semidefinite=semi), 2

        self._settle(
            transition_matrix=(moving, 2),
            process_covariance=covariance(process_covariance, "process_covariance", n_states, True),
            observation_matrix=(observing, 2),
            observation_covariance=covariance(
                observation_covariance, "observation_covariance", n_observed, False
            ),
            initial_mean=(mean, 1),
            initial_covariance=covariance(initial_covariance, "initial_covariance", n_states, True),
        )

    @cached_property
    def batch_shape(self) -> Shape:
        return self.initial_mean.shape[:-1]

    @cached_property
    def state_size(self) -> int:
        return self.observation_matrix.shape[-1]

    @cached_property
    def observation_size(self) -> int:
        return self.observation_matrix.shape[-2]

    @cached_property
    def _form(self) -> Form:
        return _linear_gaussian.linear_form(self.state_size, self.observation_size)

    @property
    def _has_density(self) -> bool:
        return not np.isnan(self._derive(_linear_gaussian.density).process_whitener).any()

    def _limits(self, dtype: np.dtype) -> np.ndarray:
        """How large each entry of the state can be before rounding swamps its process noise."""
        deviations = np.sqrt(abs(diagonal(self.process_covariance)))
        return np.where(deviations > 0, deviations / (2 * float(np.finfo(dtype).eps)), np.inf)


def _parameter(value: ArrayLike, name: str, *axes: str) -> np.ndarray:
    array = as_parameter(value, name)
    return checks.finite_parameter(
        array if array.ndim else array.reshape([1] * len(axes)), name, *axes
    )
