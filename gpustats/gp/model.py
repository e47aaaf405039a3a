"""What all covariance functions share, and their sums and products."""

import collections
import dataclasses
import inspect
import math
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np

from gpustats._compiler.values import apply
from gpustats._runtime import checks, display
from gpustats._runtime.arrays import ArrayLike, Shape, as_parameter, as_rows
from gpustats._runtime.batch import Parameters, broadcast_batches, common_labels, labelled
from gpustats._runtime.dates import durations_in_days
from gpustats._runtime.frames import Names
from gpustats._runtime.tabular import Roles, Translation, tabular
from gpustats.gp._correlation import PER_COLUMN, Correlation, Pairs, correlation_of

Columns = int | str | Sequence[int | str] | None


def name_columns(call: Translation) -> None:
    """Gives a call's covariance the places of the columns that it names."""
    name, names = call.roles.records[0], call.labels.columns
    points = call.arguments[call.roles.data]
    if names and not hasattr(points, "__dask_graph__"):
        points = call.arguments[call.roles.data] = as_rows(points, call.roles.data)
        if points.shape[-1] != len(names):  # The covariance comes from another table.
            call.remember(columns=(names := None))
    if names and isinstance(covariance := call.arguments[name], Covariance):
        call.arguments[name] = covariance._placed(names)


@dataclass_transform(eq_default=False, frozen_default=True)
class Covariance(Parameters):
    """A covariance function, or a batch of them. Combine them, or numbers, with ``+`` and ``*``.

    A `variance` or `alpha` is a number or one per member, (...). A `lengthscale` or `period` is a
    number or (..., 1 or D), so one for each member is (B, 1). `columns` chooses the columns of x
    that a covariance sees, by number or by name, and D is then their number. A duration may stand
    for a number of days.

    A subclass lists its positive hyperparameters as a dataclass does, and defines `correlation`.
    It gets `variance` and `columns` without asking.

    Examples
    --------
    >>> from gpustats.gp import RBF, Periodic, White
    >>> seasons = RBF(lengthscale=90.0) * Periodic(period=1.0) + White(0.1)
    >>> list(seasons.hyperparameters)[:3]
    ['rbf.variance', 'rbf.lengthscale', 'periodic.variance']
    """

    __array_ufunc__ = None  # so that a NumPy number on the left defers to us

    _LABEL: ClassVar[str]  # for its hyperparameters in a sum or a product
    _NAMES: ClassVar[tuple[str, ...]]  # of the hyperparameters, from the variance on
    _SETTINGS: ClassVar[tuple[str, ...]] = ()  # the fields that choose a formula
    _IMPLIED: ClassVar[dict[str, Any]] = {"variance": 1.0, "columns": None}  # with their defaults

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        listed = inspect.get_annotations(cls)
        if bare := {*PER_COLUMN, "variance"}.intersection(vars(cls)) - {*listed}:
            raise TypeError(f"Annotate a hyperparameter, as in `{bare.pop()}: float = 1.0`.")
        for name, default in cls._IMPLIED.items():
            if name not in listed and name not in getattr(cls, "__dataclass_fields__", ()):
                listed[name] = Any
                setattr(cls, name, dataclasses.field(default=default, kw_only=True))
        cls.__annotations__ = listed
        dataclasses.dataclass(cls, frozen=True, eq=False)
        fields = [field.name for field in dataclasses.fields(cls)]
        if taken := {"noise", "mean"}.intersection(fields):
            raise TypeError(f"A covariance cannot have a hyperparameter named {taken.pop()!r}.")
        fitted = [name for name in fields if name not in ("variance", "columns", *cls._SETTINGS)]
        cls._NAMES = ("variance", *fitted)
        if "correlation" in vars(cls) or not hasattr(cls, "_LABEL"):
            cls._LABEL = re.sub("(?<=[a-z])(?=[A-Z])", "_", cls.__name__).lower()

    def __post_init__(self) -> None:
        fields, arrays = self._fields(), {}
        for name in self._NAMES:
            array = checks.finite_parameter(durations_in_days(fields[name], name), name)
            checks.reject(array <= 0, array, name, "it must be positive.")
            if name in PER_COLUMN:
                array = np.atleast_1d(array)
                checks.require_axes(array, name, "1 or D")
            arrays[name] = array, int(name in PER_COLUMN)
        self._settle(**arrays)
        if fields.get("columns") is not None:
            vars(self)["columns"] = _checked_columns(fields["columns"])

    def correlation(self, a: Any, b: Any) -> Any:
        """The covariance of two points over the `variance`, in NumPy. A subclass defines it.

        It is run once, on stand-ins for the vectors `a` and `b` and for the hyperparameters of one
        member, and may do what the functions of an `smc.Model` may.
        """
        raise NotImplementedError(f"{type(self).__name__} defines no correlation(self, a, b).")

    def distance(self, a: Any, b: Any) -> Any:
        """For `correlation`: the distance between the points in length scales."""
        return np.sqrt(apply("capped", np.sum(((a - b) / vars(self)["lengthscale"]) ** 2)))

    @property
    def parts(self) -> tuple["Covariance", ...]:
        """The covariances that make up this one, from left to right."""
        return (self,)

    @property
    def terms(self) -> tuple["Covariance", ...]:
        """The covariances whose sum this one is, from left to right."""
        return (self,)

    @property
    def batch_shape(self) -> Shape:
        return vars(self.parts[0])["variance"].shape

    @property
    def failed(self) -> np.ndarray:
        """Which members come from a fit that failed, and hold NaN."""
        return np.isnan(vars(self)["variance"])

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
        changed = self._with(iter((values | dict(hyperparameters)).values()), check=True)
        return labelled(changed, self._labels)

    def _placed(self, names: Names) -> Self:
        """With the places of any columns that it names, for points that have these."""
        columns = getattr(self, "columns", None) or ()
        if not any(isinstance(column, str) for column in columns):
            return self
        for column in columns:
            if isinstance(column, str) and column not in names:
                raise ValueError(f"columns names {column!r}, but x has the columns {names}.")
        places = [names.index(column) if isinstance(column, str) else column for column in columns]
        return labelled(self._replace(columns=_checked_columns(places)), self._labels)

    def _column_names(self) -> Names | None:
        """Of the columns that it sees."""
        columns, names = getattr(self, "columns", None), self.column_names
        return names and (
            tuple(names[c] if type(c) is int else c for c in columns) if columns else names
        )

    def _with(self, values: Iterator[np.ndarray], check: bool) -> Self:
        """A copy with the next of `values`, which unless checked share their batch axes."""
        own = {name: next(values) for name in self._NAMES}
        return type(self)(**self._fields() | own) if check else self._replace(**own)

    @tabular(Roles("a", new="b", records=("self",), takes_dates=True, after_columns=name_columns))
    def __call__(self, a: ArrayLike, b: ArrayLike | None = None) -> np.ndarray:
        """The (..., A, B) covariances of two sets of points, in NumPy and float64.

        Without `b`, those of `a` with itself, which alone have `White` on their diagonal.
        """
        a = as_parameter(as_rows(a, "a"), "a")
        same = np.eye(a.shape[-2], dtype=bool) if b is None else np.False_
        b = a if b is None else as_parameter(as_rows(b, "b"), "b")
        checks.require_trailing(b, "b", a.shape[-1:], "to match the columns of a")
        checks.require_finite(a, "a")
        checks.require_finite(b, "b")
        batch = broadcast_batches(covariance=self.batch_shape, a=a.shape[:-2], b=b.shape[:-2])
        count, shape = math.prod(batch), (a.shape[-2], b.shape[-2])
        a, b = (
            np.broadcast_to(p, batch + p.shape[-2:]).reshape(count, *p.shape[-2:]) for p in (a, b)
        )
        with np.errstate(all="ignore"):
            values = self._broadcast_to(batch)._reshape((count,))._between(Pairs(a, b, same))
        return np.array(np.broadcast_to(values, (count, *shape))).reshape(batch + shape)

    def _between(self, pairs: Pairs) -> np.ndarray:
        variance, *others = (getattr(self, name) for name in self._NAMES)
        correlation = self._traced(pairs.a.shape[2])
        own = [1 / v if v.ndim > 1 else v for v in others]
        columns = getattr(self, "columns", None) or slice(None)
        seen = Pairs(pairs.a[..., columns], pairs.b[..., columns], pairs.same)
        playback = correlation.playback(np.column_stack([variance, *own])[:, 1:], seen)
        return variance[:, None, None] * playback[correlation.value]

    def _traced(self, n_dims: int) -> Correlation:
        """For points with that many columns."""
        columns = getattr(self, "columns", None)
        if columns and str in map(type, columns):
            raise ValueError(f"columns is {columns}, but x is no data frame, and has no names.")
        if columns and max(columns) >= n_dims:
            raise ValueError(f"columns is {columns}, but x has only {n_dims} columns.")
        count, sizes = len(columns) if columns else n_dims, []
        for name in self._NAMES[1:]:
            shape = getattr(self, name).shape
            sizes.append(shape[-1] if name in PER_COLUMN else 1)
            if sizes[-1] not in (1, count):
                seen = f"it is for {count} columns" if columns else f"x has {count} columns"
                raise ValueError(
                    f"{name} has shape {shape}, but {seen}. "
                    f"Its last axis must be 1 or D; one {name} per member is (B, 1)."
                )
        settings = tuple((name, getattr(self, name)) for name in self._SETTINGS)
        kind: Any = type(self)
        return correlation_of(kind, settings, tuple(sizes), count)

    def __add__(self, other: "Covariance | float") -> "Sum":
        return _combine(Sum, self, other)

    def __radd__(self, other: float) -> "Sum":
        return _combine(Sum, other, self)

    def __mul__(self, other: "Covariance | float") -> "Product":
        return _combine(Product, self, other)

    def __rmul__(self, other: float) -> "Product":
        return _combine(Product, other, self)

    def __repr__(self) -> str:
        def spell(name: str, value: Any) -> str:
            if name not in self._NAMES:
                return f"{name}={value}"
            value = value[0] if name in PER_COLUMN and value.shape == (1,) else value
            return f"{name}={display.spell(value)}"

        shown = self._fields()
        if "columns" in shown:
            shown["columns"] = self._column_names() or shown["columns"]
        fields = [spell(name, value) for name, value in shown.items() if value is not None]
        return f"{type(self).__name__}({', '.join(fields)})"


def _checked_columns(columns: Any) -> tuple[int | str, ...]:
    chosen = tuple(
        str(column) if isinstance(column, str) else checks.as_integer(column, "A column", 0)
        for column in checks.as_list(columns)
    )
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"columns is {columns!r}; name at least one column, and none twice.")
    return chosen


def _combine(kind: type, *sides: Any) -> Any:
    if not all(isinstance(side, Covariance | numbers.Real) for side in sides):
        return NotImplemented
    return kind(*(side if isinstance(side, Covariance) else Constant(side) for side in sides))


class Constant(Covariance):
    """`variance` for every pair of points: an unknown offset."""

    _IMPLIED: ClassVar[dict[str, Any]] = {}
    variance: ArrayLike = 1.0

    def correlation(self, a: Any, b: Any) -> Any:
        return 1.0


class Pair(Covariance):
    """Two covariances, with the same batch axes."""

    _IMPLIED: ClassVar[dict[str, Any]] = {}
    _COMBINE: ClassVar[np.ufunc]
    left: Covariance
    right: Covariance

    def __post_init__(self) -> None:
        left, right = self.left, self.right
        for name, side in (("left", left), ("right", right)):
            checks.require_type(side, name, Covariance, "a covariance such as gp.RBF()")
        batch = broadcast_batches(left=left.batch_shape, right=right.batch_shape)
        self.__setstate__({"left": left._broadcast_to(batch), "right": right._broadcast_to(batch)})
        if labels := common_labels(left, right):
            vars(self).update(vars(self._with_labels(labels)))

    def _placed(self, names: Names) -> Self:
        left, right = self.left._placed(names), self.right._placed(names)
        return self if left is self.left and right is self.right else type(self)(left, right)

    @property
    def parts(self) -> tuple[Covariance, ...]:
        return self.left.parts + self.right.parts

    @property
    def failed(self) -> np.ndarray:
        return self.left.failed | self.right.failed

    def _with(self, values: Iterator[np.ndarray], check: bool) -> Self:
        return type(self)(self.left._with(values, check), self.right._with(values, check))

    def _between(self, pairs: Pairs) -> np.ndarray:
        return self._COMBINE(self.left._between(pairs), self.right._between(pairs))


class Sum(Pair):
    """``left + right``."""

    _COMBINE = np.add

    @property
    def terms(self) -> tuple[Covariance, ...]:
        return self.left.terms + self.right.terms

    def __repr__(self) -> str:
        return f"{self.left!r} + {self.right!r}"


class Product(Pair):
    """``left * right``."""

    _COMBINE = np.multiply

    def __repr__(self) -> str:
        sides = self.left, self.right
        return " * ".join(f"({side!r})" if type(side) is Sum else repr(side) for side in sides)
