"""What all distributions share.

Each is written once, with NumPy's ufuncs, and serves plain arrays and traced values alike. Terms
that no particle changes are bracketed together, so that a filter computes them once a step.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from gpustats._core import checks
from gpustats._core.arrays import ArrayLike, Shape, as_parameter
from gpustats._core.batch import broadcast_batches
from gpustats._core.philox import Rng, key_from
from gpustats.smc._noise import Noise, Words
from gpustats.smc._tracing.tape import Untraceable
from gpustats.smc._tracing.values import apply, as_traced_array, is_traced

Size = int | Shape | None


class Source(Protocol):
    """The draws from which all others are made, each of one shape."""

    def standard(self, kind: str) -> Any:
        """A "uniform", "exponential" or "normal"."""

    def sample(self, kind: str, *parameters: ArrayLike) -> Any:
        """A draw by one of the samplers that reject."""


class Range(NamedTuple):
    holds: Callable[[Any], Any]
    wording: str


FINITE = Range(np.isfinite, "finite")
POSITIVE = Range(lambda x: (x > 0) & (x < np.inf), "positive and finite")
NOT_NEGATIVE = Range(lambda x: (x >= 0) & (x < np.inf), "finite and not negative")
PROBABILITY = Range(lambda x: (x >= 0) & (x <= 1), "from 0 to 1")
WHOLE = Range(lambda x: NOT_NEGATIVE.holds(x) & (x == np.floor(x)), "a whole number, not negative")


class Distribution:
    """The base of the distributions.

    Parameters broadcast, and make independent variables. A plain number that is out of range is an
    error. A traced one gives NaN, which fails its filter.
    """

    event_shape: Shape = ()
    is_discrete: ClassVar[bool] = False
    batch_shape: Shape
    _names: tuple[str, ...]
    _conditions: list[Any]  # on traced parameters

    def logpdf(self, x: ArrayLike) -> Any:
        """The log density, or the log probability of a count; -inf outside the support."""
        with np.errstate(all="ignore"):
            value = self._logpdf(numbers(x, "x"))
        return value[()] if isinstance(value, np.ndarray) else value

    def sample(self, size: Size = None, *, rng: Rng = None) -> np.ndarray:
        """Draws, as a float64 NumPy array. A model's functions use ``rng.draw`` instead."""
        if self._conditions or is_traced([getattr(self, name) for name in self._names]):
            raise Untraceable("Inside a model, draw with rng.draw(distribution).")
        with np.errstate(all="ignore"):
            return np.asarray(self._draw(_ArraySource(key_from(rng), self._shape_for(size))))[()]

    @property
    def support(self) -> tuple[Any, Any]:
        """The lowest and the highest value."""
        return -np.inf, np.inf

    def __repr__(self) -> str:
        values = (getattr(self, name) for name in self._names)
        shown = (repr(v.tolist() if isinstance(v, np.ndarray | np.generic) else v) for v in values)
        return f"{type(self).__name__}({', '.join(map('{}={}'.format, self._names, shown))})"

    def _settle(self, **parameters: tuple[ArrayLike, Range]) -> None:
        self._names, self._conditions = tuple(parameters), []
        for name, (value, allowed) in parameters.items():
            setattr(self, name, value := numbers(value, name))
            self._require(allowed.holds(value), value, name, f"it must be {allowed.wording}.")
        self.batch_shape = broadcast_batches(**{n: np.shape(getattr(self, n)) for n in parameters})

    def _require(self, holds: Any, value: Any, name: str, remedy: str) -> None:
        if is_traced(holds):
            self._conditions.append(holds)
        else:
            bad = ~np.asarray(holds, bool)
            name = f"{type(self).__name__}'s {name}"
            checks.reject(bad, np.broadcast_to(value, bad.shape), name, remedy)

    def _shape_for(self, size: Size) -> Shape:
        if size is None:
            return self.batch_shape
        shape = checks.as_shape(size)
        if broadcast_batches(size=shape, parameters=self.batch_shape) != shape:
            raise ValueError(f"size is {size}, but the parameters have shape {self.batch_shape}.")
        return shape

    def _if_valid(self, value: Any) -> Any:
        if not self._conditions:
            return value
        return where(functools.reduce(operator.and_, self._conditions), value, np.nan)

    def _logpdf(self, x: Any) -> Any:
        return self._if_valid(self._log_density(x))

    def _logpdf_of_seen(self, x: Any) -> Any:
        """Zero where x is missing."""
        return where(np.isnan(x), 0, self._logpdf(x))

    def _draw(self, source: Source) -> Any:
        return self._if_valid(self._variate(source))

    def _log_density(self, x: Any) -> Any:
        raise NotImplementedError

    def _variate(self, source: Source) -> Any:
        raise NotImplementedError


def numbers(value: ArrayLike, name: str) -> Any:
    return (as_traced_array(value) if is_traced(value) else as_parameter(value, name))[()]


def where(condition: Any, yes: Any, no: Any) -> Any:
    return apply("where", condition, yes, no)


def within(inside: Any, x: Any, log_density: Any) -> Any:
    """The log density where x is inside the support, NaN where x is, and else -inf."""
    return where(inside, log_density, where(np.isnan(x), np.nan, -np.inf))


def log_poisson(k: Any, mean: Any) -> Any:
    """``log(mean^k exp(-mean) / k!)``, also where k is not whole."""
    return -apply("stirling_rest", k) - apply("deviance", k, mean, k - mean)


def log_binomial(k: Any, others: Any, p: Any, q: Any, gap: Any) -> Any:
    """Of k successes and `others` failures, where ``q = 1 - p`` and `gap` is k less its mean."""
    n, rest = k + others, functools.partial(apply, "stirling_rest")
    ways = rest(n) - rest(k) - rest(others)
    return ways - apply("deviance", k, n * p, gap) - apply("deviance", others, n * q, -gap)


def gamma_parts(source: Source, shape: Any) -> tuple[Any, Any]:
    """(g, e) such that ``g exp(e)`` is a gamma draw, which may be too small for a float."""
    small = shape < 1
    larger = source.sample("gamma", where(small, shape + 1, shape))
    return larger, where(small, source.standard("exponential") * (-1 / shape), 0)


def standard_gamma(source: Source, shape: Any) -> Any:
    larger, exponent = gamma_parts(source, shape)
    return larger * np.exp(exponent)


class _ArraySource:
    def __init__(self, key: np.uint64, shape: Shape) -> None:
        self._noise = Noise(key, np.arange(math.prod(shape)), 1, 0, 1)
        self._shape, self._words = shape, Words()

    def standard(self, kind: str) -> np.ndarray:
        return self._noise.standard(kind, self._words.take(kind)).reshape(self._shape)

    def sample(self, kind: str, *parameters: ArrayLike) -> np.ndarray:
        columns = (np.broadcast_to(values, self._shape).reshape(-1, 1) for values in parameters)
        return self._noise.sample(kind, self._words.site(), *columns).reshape(self._shape)
