"""Covariance functions, and their sums and products."""

import collections
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from gpustats._runtime import checks, display
from gpustats._runtime.arrays import ArrayLike, Shape, as_parameter, as_rows
from gpustats._runtime.batch import Parameters, broadcast_batches

Columns = int | Sequence[int] | None
PER_COLUMN = ("lengthscale", "period")


class Covariance(Parameters):
    """A covariance function, or a batch of them. Combine them, or numbers, with ``+`` and ``*``.

    A `variance` or `alpha` is a number or one per member, (...). A `lengthscale` or `period` is a
    number or (..., 1 or D), so one for each member is (B, 1). `columns` chooses the columns of x
    that a covariance sees, and D is then their number.

    Examples
    --------
    >>> seasons = RBF(lengthscale=90.0) * Periodic(period=1.0) + White(0.1)
    >>> list(seasons.hyperparameters)[:3]
    ['rbf.variance', 'rbf.lengthscale', 'periodic.variance']
    """

    __array_ufunc__ = None  # so that a NumPy number on the left defers to us

    @property
    def parts(self) -> tuple["Part", ...]:
        """The covariances that make up this one, from left to right."""
        raise NotImplementedError

    @property
    def batch_shape(self) -> Shape:
        return self.parts[0].variance.shape

    @property
    def failed(self) -> np.ndarray:
        """Which members come from a fit that failed, and hold NaN."""
        return np.isnan(self.parts[0].variance)

    @property
    def hyperparameters(self) -> dict[str, np.ndarray]:
        """By name. In a sum or product a name starts with its part's, as in "rbf.variance", and
        parts of one kind are numbered from 1, as in "rbf2.variance"."""
        kinds = [part._LABEL for part in self.parts]
        totals = collections.Counter(kinds)
        found: dict[str, np.ndarray] = {}
        for i, (part, kind) in enumerate(zip(self.parts, kinds, strict=True)):
            number = kinds[: i + 1].count(kind) if totals[kind] > 1 else ""
            prefix = f"{kind}{number}." if len(kinds) > 1 else ""
            found |= {prefix + name: getattr(part, name) for name in part._NAMES}
        return found

    def replace(self, hyperparameters: Mapping[str, ArrayLike]) -> Self:
        """A copy with other values for the named hyperparameters."""
        values = self.hyperparameters
        for name in hyperparameters:
            checks.require_choice(name, "A hyperparameter's name", *values)
        return self._with(iter((values | dict(hyperparameters)).values()), check=True)

    def _with(self, values: Iterator[np.ndarray], check: bool) -> Self:
        """A copy with the next of `values`, which unless checked share their batch axes."""
        raise NotImplementedError

    def __call__(self, a: ArrayLike, b: ArrayLike | None = None) -> np.ndarray:
        """The (..., A, B) covariances of two sets of points, in NumPy and float64.

        Without `b`, those of `a` with itself, which alone have `White` on their diagonal.
        """
        from gpustats.gp._priors import between  # It builds on this module.

        rows = as_parameter(as_rows(a, "a"), "a")
        return between(self, rows, None if b is None else as_parameter(as_rows(b, "b"), "b"))

    def __add__(self, other: "Covariance | float") -> "Sum":
        return _combine(Sum, self, other)

    def __radd__(self, other: float) -> "Sum":
        return _combine(Sum, other, self)

    def __mul__(self, other: "Covariance | float") -> "Product":
        return _combine(Product, self, other)

    def __rmul__(self, other: float) -> "Product":
        return _combine(Product, other, self)


def _combine(kind: type, *sides: Any) -> Any:
    if not all(isinstance(side, Covariance | numbers.Real) for side in sides):
        return NotImplemented
    return kind(*(side if isinstance(side, Covariance) else Constant(side) for side in sides))


class Part(Covariance):
    """A covariance that is no sum or product."""

    _LABEL: ClassVar[str]
    _NAMES: ClassVar[tuple[str, ...]] = ("variance", "lengthscale")
    variance: np.ndarray

    @property
    def parts(self) -> tuple["Part", ...]:
        return (self,)

    def _store(self, values: Sequence[ArrayLike], **settings: Any) -> None:
        fields = {}
        for name, value in zip(self._NAMES, values, strict=True):
            array = checks.finite_parameter(value, name)
            checks.reject(array <= 0, array, name, "it must be positive.")
            if name in PER_COLUMN:
                array = np.atleast_1d(array)
                checks.require_axes(array, name, "1 or D")
            fields[name] = array, int(name in PER_COLUMN)
        self._settle(**fields)
        if settings.get("columns") is not None:
            settings["columns"] = _checked_columns(settings["columns"])
        self.__dict__.update(settings)

    def _with(self, values: Iterator[np.ndarray], check: bool) -> Self:
        own = {name: next(values) for name in self._NAMES}
        return type(self)(**self._fields() | own) if check else self._replace(**own)

    def __repr__(self) -> str:
        def spell(name: str, value: Any) -> str:
            if name not in self._NAMES:
                return f"{name}={value}"
            value = value[0] if name in PER_COLUMN and value.shape == (1,) else value
            return f"{name}={display.spell(value)}"

        fields = [spell(name, value) for name, value in self._fields().items() if value is not None]
        return f"{type(self).__name__}({', '.join(fields)})"


def _checked_columns(columns: Any) -> tuple[int, ...]:
    chosen = tuple(checks.as_integer(column, "A column", 0) for column in checks.as_list(columns))
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"columns is {columns!r}; name at least one column, and none twice.")
    return chosen


@dataclass(frozen=True, eq=False, init=False)
class RBF(Part):
    """``variance * exp(-r**2 / 2)``, where r is the distance in length scales.

    Examples
    --------
    >>> RBF(lengthscale=[[0.5], [2.0]], variance=3.0).batch_shape
    (2,)
    """

    _LABEL = "rbf"
    lengthscale: np.ndarray
    variance: np.ndarray
    columns: tuple[int, ...] | None

    def __init__(
        self, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0, *, columns: Columns = None
    ) -> None:
        self._store((variance, lengthscale), columns=columns)


@dataclass(frozen=True, eq=False, init=False)
class Matern(Part):
    """``variance * exp(-s)`` times 1, ``1 + s`` or ``1 + s + s**2 / 3``, for `nu` of 0.5, 1.5 or
    2.5, where s is ``sqrt(2 * nu)`` times the distance in length scales.

    Its functions can be differentiated 0, 1 or 2 times.
    """

    _LABEL = "matern"
    lengthscale: np.ndarray
    variance: np.ndarray
    nu: float
    columns: tuple[int, ...] | None

    def __init__(
        self,
        lengthscale: ArrayLike = 1.0,
        variance: ArrayLike = 1.0,
        *,
        nu: float = 1.5,
        columns: Columns = None,
    ) -> None:
        if not isinstance(nu, numbers.Real) or nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu is {nu!r}; it must be 0.5, 1.5 or 2.5. For infinity, use RBF.")
        self._store((variance, lengthscale), nu=float(nu), columns=columns)


@dataclass(frozen=True, eq=False, init=False)
class RationalQuadratic(Part):
    """``variance * (1 + r**2 / (2 * alpha))**-alpha``, where r is the distance in length scales."""

    _LABEL = "rational_quadratic"
    _NAMES = ("variance", "lengthscale", "alpha")
    lengthscale: np.ndarray
    variance: np.ndarray
    alpha: np.ndarray
    columns: tuple[int, ...] | None

    def __init__(
        self,
        lengthscale: ArrayLike = 1.0,
        variance: ArrayLike = 1.0,
        *,
        alpha: ArrayLike = 1.0,
        columns: Columns = None,
    ) -> None:
        self._store((variance, lengthscale, alpha), columns=columns)


@dataclass(frozen=True, eq=False, init=False)
class Periodic(Part):
    """``variance * exp(-2 * sum((sin(pi * (a - b) / period) / lengthscale)**2))``.

    The sum is over the columns, which keeps it positive definite in any dimension. The length scale
    has no unit: at 1 the functions are close to sine waves, and below it they grow more detailed.
    """

    _LABEL = "periodic"
    _NAMES = ("variance", "lengthscale", "period")
    lengthscale: np.ndarray
    variance: np.ndarray
    period: np.ndarray
    columns: tuple[int, ...] | None

    def __init__(
        self,
        lengthscale: ArrayLike = 1.0,
        variance: ArrayLike = 1.0,
        *,
        period: ArrayLike = 1.0,
        columns: Columns = None,
    ) -> None:
        self._store((variance, lengthscale, period), columns=columns)


@dataclass(frozen=True, eq=False, init=False)
class Linear(Part):
    """``variance * sum(a * b / lengthscale**2)``: lines through zero. Add a `Constant` to free
    their intercept."""

    _LABEL = "linear"
    lengthscale: np.ndarray
    variance: np.ndarray
    columns: tuple[int, ...] | None

    def __init__(
        self, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0, *, columns: Columns = None
    ) -> None:
        self._store((variance, lengthscale), columns=columns)


@dataclass(frozen=True, eq=False, init=False)
class Constant(Part):
    """`variance` for every pair of points: an unknown offset."""

    _LABEL = "constant"
    _NAMES = ("variance",)
    variance: np.ndarray

    def __init__(self, variance: ArrayLike = 1.0) -> None:
        self._store((variance,))


@dataclass(frozen=True, eq=False, init=False)
class White(Part):
    """`variance` for a point with itself, and 0 for any other, even at the same place.

    Unlike `noise` it is part of the function, so predicted variances include it.
    """

    _LABEL = "white"
    _NAMES = ("variance",)
    variance: np.ndarray

    def __init__(self, variance: ArrayLike = 1.0) -> None:
        self._store((variance,))


@dataclass(frozen=True, eq=False, init=False)
class Pair(Covariance):
    """Two covariances, with the same batch axes."""

    left: Covariance
    right: Covariance

    def __init__(self, left: Covariance, right: Covariance) -> None:
        for name, side in (("left", left), ("right", right)):
            checks.require_type(side, name, Covariance, "a covariance such as gp.RBF()")
        batch = broadcast_batches(left=left.batch_shape, right=right.batch_shape)
        self.__setstate__({"left": left._broadcast_to(batch), "right": right._broadcast_to(batch)})

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.left.parts + self.right.parts

    @property
    def failed(self) -> np.ndarray:
        return self.left.failed | self.right.failed

    def _with(self, values: Iterator[np.ndarray], check: bool) -> Self:
        return type(self)(self.left._with(values, check), self.right._with(values, check))


class Sum(Pair):
    """``left + right``."""

    def __repr__(self) -> str:
        return f"{self.left!r} + {self.right!r}"


class Product(Pair):
    """``left * right``."""

    def __repr__(self) -> str:
        sides = self.left, self.right
        return " * ".join(f"({side!r})" if type(side) is Sum else repr(side) for side in sides)
