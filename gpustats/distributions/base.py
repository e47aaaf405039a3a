"""What all distributions share: their parameters, their checks and their public methods."""

import dataclasses
import functools
import inspect
import math
import operator
import typing
from typing import Any, ClassVar, Self

import numpy as np

from gpustats._compiler.tape import Untraceable
from gpustats._compiler.values import apply, is_traced
from gpustats._runtime import checks, memory
from gpustats._runtime.arrays import ArrayLike, Shape
from gpustats._runtime.batch import broadcast_batches
from gpustats._runtime.philox import Rng, key_from
from gpustats.distributions._draws import ArrayDraws, Draws
from gpustats.distributions._formulas import numbers, where
from gpustats.distributions._ranges import FINITE, Range

Size = int | Shape | None

WRAPPED = "distribution"  # the parameter of a class that wraps another


class MissingMethodError(NotImplementedError):
    """A distribution was asked for something that its class does not define."""


@typing.dataclass_transform(eq_default=False)
class Distribution:
    """The base of the distributions, ours and yours.

    Parameters broadcast, and make independent variables. A plain number that is out of range is an
    error. A traced one gives NaN, which fails its filter.

    A subclass lists its parameters as a dataclass does, each annotated with `Real`, `Positive`,
    `NotNegative`, `Probability`, `Whole` or `Vector`. As in SciPy, it then defines ``_logpdf(x)``,
    and may define ``_cdf(x)``, ``_sf(x)`` and ``_draw(rng)``. These need only be right inside the
    `support`.

    Examples
    --------
    >>> from gpustats.distributions import Positive
    >>> class Rayleigh(Distribution):
    ...     scale: Positive = 1
    ...     support = 0, np.inf
    ...
    ...     def _logpdf(self, x):
    ...         return np.log(x / self.scale**2) - 0.5 * (x / self.scale) ** 2
    >>> Rayleigh(2).logpdf([-1, 2]).round(4)
    array([   -inf, -1.1931])
    """

    if typing.TYPE_CHECKING:
        __dataclass_fields__: ClassVar[dict[str, Any]]

    event_shape = typing.cast(Shape, ())
    batch_shape = typing.cast(Shape, ())
    is_discrete = False

    # For mixtures and hidden Markov models. A subclass sets these without annotations.
    _never_fitted: ClassVar[tuple[str, ...]] = ()
    _linked: ClassVar[str] = "loc"  # what predictors act on; without it, the first to be fitted
    _closed_form: ClassVar[str] = ""  # the name of its M-step in _latent.records.Solver, if any
    _is_elliptical: ClassVar[bool] = False  # whether it is the multivariate normal or t
    _is_checked: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, eq=False, repr=False)

    def __post_init__(self) -> None:
        self._conditions: list[Any] = []  # on traced parameters
        batches = {}
        for name, allowed in ranges_of(typing.cast(Any, type(self))).items():
            setattr(self, name, value := numbers(getattr(self, name), name))
            if allowed.axes:
                checks.require_axes(np.asarray(value), name, *allowed.axes)
            shape, holds = np.shape(value), allowed.holds(value)
            batches[name] = shape[: len(shape) - len(allowed.axes)]
            if allowed.axes and is_traced(holds):
                holds = np.all(holds, axis=-1)
            self._require(holds, value, name, f"it must be {allowed.wording}.")
        self.batch_shape = broadcast_batches(**batches)

    @classmethod
    def given(cls, inner: "type[Distribution] | Family | None" = None, /, **held: Any) -> "Family":
        """The class with some parameters held, as a mixture's component or an HMM's emission.

        `Truncated` and `ZeroInflated` also take the class that they wrap.

        Examples
        --------
        >>> from gpustats.distributions import Normal, StudentT, Truncated
        >>> StudentT.given(df=4), Truncated.given(Normal, low=0)
        (StudentT.given(df=4), Truncated.given(Normal, low=0))
        """
        own = [field.name for field in dataclasses.fields(cls)]
        if (inner is not None) != (WRAPPED in own):
            example = "(Normal, ...)" if inner is None else f"({own[0]}=...)"
            raise TypeError(f"Call it as {cls.__name__}.given{example}.")
        rest = Family((), {}) if inner is None else Family.of(inner, "The wrapped distribution")
        family = Family((cls, *rest.kinds), rest.held | held)
        for name in family.held.keys() - {*family.names}:
            raise TypeError(f"{cls.__name__} has no parameter {name!r}, only {family.names}.")
        return family

    @classmethod
    def _unchecked(cls, **parameters: Any) -> Self:
        """For the parameters of a fit, which are NaN for a member that failed."""
        distribution = object.__new__(cls)
        vars(distribution)["_is_checked"] = False
        cls.__init__(distribution, **parameters)
        return distribution

    @property
    def support(self) -> tuple[Any, Any]:
        """The lowest and the highest value."""
        return 0.0 if self.is_discrete else -np.inf, np.inf

    def logpdf(self, x: ArrayLike) -> Any:
        """The log density, or the log probability of a count; -inf outside the support."""
        with np.errstate(all="ignore"):
            return _unwrapped(self._checked_logpdf(numbers(x, "x")))

    def logcdf(self, x: ArrayLike) -> Any:
        """The log probability of a value of at most x."""
        with np.errstate(all="ignore"):
            return _unwrapped(self._checked_log_tails(numbers(x, "x"))[0])

    def logsf(self, x: ArrayLike) -> Any:
        """The log probability of a value above x."""
        with np.errstate(all="ignore"):
            return _unwrapped(self._checked_log_tails(numbers(x, "x"))[1])

    def cdf(self, x: ArrayLike) -> Any:
        """The probability of a value of at most x."""
        return np.exp(self.logcdf(x))

    def sf(self, x: ArrayLike) -> Any:
        """The probability of a value above x. It stays accurate where ``1 - cdf(x)`` would not."""
        return np.exp(self.logsf(x))

    def sample(self, size: Size = None, *, rng: Rng = None) -> np.ndarray:
        """Draws, as a float64 NumPy array. A model's functions use ``rng.draw`` instead."""
        if self._conditions or is_traced(list(self._parameters().values())):
            raise Untraceable("Inside a model, draw with rng.draw(distribution).")
        with np.errstate(all="ignore"):
            draws = ArrayDraws(key_from(rng), self._shape_for(size))
            return np.asarray(self._checked_draw(draws), float)[()]

    def __repr__(self) -> str:
        shown = (
            f"{name}={value.tolist() if isinstance(value, np.ndarray | np.generic) else value!r}"
            for name, value in self._parameters().items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    # What a subclass defines.

    def _logpdf(self, x: Any) -> Any:
        raise self._lacks("_logpdf")

    def _cdf(self, x: Any) -> Any:
        raise self._lacks("_cdf")

    def _sf(self, x: Any) -> Any:
        return 1 - self._cdf(x)

    def _log_tails(self, x: Any) -> tuple[Any, Any]:
        """The logs of `_cdf` and `_sf`. A class gives these instead if those would underflow."""
        return np.log(self._cdf(x)), np.log(self._sf(x))

    def _draw(self, rng: Draws) -> Any:
        uniform = rng.random()
        try:
            return self._quantile(np.log(uniform), np.log1p(-uniform))
        except MissingMethodError:
            raise self._lacks("_draw or _cdf") from None

    def _quantile(self, log_below: Any, log_above: Any) -> Any:
        """The least value with those tails, by bisection among the float64s of the support."""
        low, high = self.support
        low, by_lower = low - self.is_discrete, log_below < log_above
        for _ in range(64):
            middle = apply("midway", low, high)
            below, above = self._checked_log_tails(middle)
            reached = where(by_lower, below >= log_below, above <= log_above)
            low, high = where(reached, low, middle), where(reached, middle, high)
        return where(np.isnan(below + log_below), np.nan, high)

    # The same for any x, and NaN where a traced parameter is out of range.

    def _checked_logpdf(self, x: Any) -> Any:
        if self.event_shape:
            checks.require_trailing(np.asarray(x), "x", self.event_shape, "to match the parameters")
            return self._if_valid(self._logpdf(x))
        inside = self._contains(x)
        outside = where(np.isnan(x), np.nan, -np.inf)
        return self._if_valid(where(inside, self._logpdf(x), outside))

    def _logpdf_of_seen(self, x: Any) -> Any:
        """Zero where x is missing."""
        missing = np.all(np.isnan(x), axis=-1) if self.event_shape else np.isnan(x)
        return where(missing, 0, self._checked_logpdf(x))

    def _checked_log_tails(self, x: Any) -> tuple[Any, Any]:
        (low, high), x = self.support, np.floor(x) if self.is_discrete else x
        before, after = x < low if self.is_discrete else x <= low, x >= high
        below, above = (where(np.isnan(x), np.nan, tail) for tail in self._log_tails(x))
        below = where(after, 0.0, where(before, -np.inf, below))
        above = where(after, -np.inf, where(before, 0.0, above))
        return self._if_valid(below), self._if_valid(above)

    def _checked_draw(self, rng: Draws) -> Any:
        return self._if_valid(self._draw(rng), len(self.event_shape))

    def _contains(self, x: Any) -> Any:
        low, high = self.support
        inside = (x > -np.inf if _is(low, -np.inf) else x >= low) & (
            x < np.inf if _is(high, np.inf) else x <= high
        )
        return inside & (x == np.floor(x)) if self.is_discrete else inside

    def _is_possible(self, x: Any) -> Any:
        """Whether x has a density that is finite, and not zero, under all parameters."""
        return self._contains(x)

    def _if_valid(self, value: Any, n_own_axes: int = 0) -> Any:
        if not self._conditions:
            return value
        valid = functools.reduce(operator.and_, self._conditions)
        return where(np.expand_dims(valid, -1) if n_own_axes else valid, value, np.nan)

    def _require(self, holds: Any, value: Any, name: str, remedy: str) -> None:
        if is_traced(holds):
            self._conditions.append(holds)
        elif self._is_checked:
            bad = ~np.asarray(holds, bool)
            name = f"{type(self).__name__}'s {name}"
            checks.reject(bad, np.broadcast_to(value, bad.shape), name, remedy)

    def _parameters(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _lacks(self, method: str) -> MissingMethodError:
        return MissingMethodError(f"{type(self).__name__} defines no {method}, which this needs.")

    def _shape_for(self, size: Size) -> Shape:
        if size is None:
            return self.batch_shape
        shape = checks.as_shape(size)
        if broadcast_batches(size=shape, parameters=self.batch_shape) != shape:
            raise ValueError(f"size is {size}, but the parameters have shape {self.batch_shape}.")
        memory.require_host(8 * math.prod(shape), f"A sample of size {size}")
        return shape


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """A class of distributions with some parameters held, as `Distribution.given` returns it."""

    kinds: tuple[type[Distribution], ...]  # any that wrap another come first
    held: dict[str, Any]

    @classmethod
    def of(cls, value: Any, name: str) -> "Family":
        if isinstance(value, Family):
            return value
        if isinstance(value, type) and issubclass(value, Distribution):
            return value.given()
        remedy = " A distribution with its parameters goes in a model, which init takes."
        raise TypeError(
            f"{name} is {value!r}; pass a class of gpustats.distributions, such as Gamma or "
            f"StudentT.given(df=4).{remedy * isinstance(value, Distribution)}"
        )

    @property
    def names(self) -> list[str]:
        """Those of all the parameters."""
        fields = (field for kind in self.kinds for field in dataclasses.fields(kind))
        return [field.name for field in fields if field.name != WRAPPED]

    def __repr__(self) -> str:
        left, spelled = dict(self.held), ""
        for kind in self.kinds[::-1]:
            own = [field.name for field in dataclasses.fields(kind) if field.name in left]
            items = [spelled] * bool(spelled) + [f"{name}={left.pop(name)!r}" for name in own]
            spelled = kind.__name__ + f".given({', '.join(items)})" * bool(items)
        return spelled


@functools.lru_cache(maxsize=256)
def ranges_of(maker: Any) -> dict[str, Range]:
    """Of a class's or a function's parameters. One with some other annotation must be finite."""
    hints = typing.get_type_hints(maker, include_extras=True)
    return {
        name: next((own for own in typing.get_args(hints[name]) if isinstance(own, Range)), FINITE)
        for name in inspect.signature(maker).parameters
    }


def _is(value: Any, number: float) -> bool:
    return isinstance(value, float) and value == number


def _unwrapped(value: Any) -> Any:
    return value[()] if isinstance(value, np.ndarray) else value
