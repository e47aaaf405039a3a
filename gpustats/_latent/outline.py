"""All of a model but its numbers: its distributions, and the names and shapes of its parameters."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpustats._latent import eigenmodels
from gpustats._runtime import checks
from gpustats._runtime.arrays import Shape
from gpustats.distributions import Categorical, Family, MultivariateT
from gpustats.distributions._ranges import Range
from gpustats.distributions.regression import Kinds, linked_name, parameters_of

Values = dict[str, np.ndarray]  # by name, with any batch axes first

TRIALS = "n"
BACKGROUND = "background_low", "background_high"
_OURS = "weights", "initial", "transition", "coefficients", "logits", *BACKGROUND


@dataclass(frozen=True)
class Column:
    """The distribution of one column, or of a whole row."""

    kinds: Kinds
    held: tuple[str, ...] = ()
    size: int = 0  # the categories, or the entries of a row; 0 for any other number

    @property
    def is_elliptical(self) -> bool:
        return self.kinds[-1]._is_elliptical

    @property
    def is_heavy(self) -> bool:
        return self.kinds[-1] is MultivariateT

    @property
    def is_categorical(self) -> bool:
        return self.kinds[-1] is Categorical

    @property
    def width(self) -> int:
        """How many columns of the data it takes."""
        return 1 if self.is_categorical else max(self.size, 1)

    @property
    def matrix_name(self) -> str:
        return "scale" if self.is_heavy else "covariance"

    def __str__(self) -> str:
        return repr(Family(self.kinds, {}))


def is_multivariate(kinds: Kinds) -> bool:
    has_vectors = any(own.axes for own in parameters_of(kinds, False).values())
    return kinds[-1]._is_elliptical or (has_vectors and kinds[-1] is not Categorical)


@dataclass(frozen=True)
class Outline:
    """A *gate* is what chooses the classes: the weights, or the initial and transition ones."""

    columns: tuple[Column, ...]
    n_classes: int  # apart from a background
    is_chain: bool
    n_predictors: int | None = None
    n_gate_predictors: int | None = None
    covariance_type: str = "full"
    has_trials: bool = False
    has_offset: bool = False
    has_background: bool = False
    is_stationary: bool = False
    held_gates: tuple[str, ...] = ()
    style: str = (
        "one"  # "tuple" even of one column, or "classic" if it stands for hmm's own classes
    )
    missing: int | None = None  # what marks a gap among classic symbols

    def __hash__(self) -> int:
        return hash((self.columns[:2], len(self.columns), self.n_classes, self.covariance_type))

    @staticmethod
    def _joined(parts: Sequence["Outline"]) -> "Outline":
        return parts[0]

    @property
    def n_all(self) -> int:
        return self.n_classes + self.has_background

    @cached_property
    def n_dims(self) -> int:
        return sum(column.width for column in self.columns)

    @property
    def is_regression(self) -> bool:
        return self.n_predictors is not None

    @property
    def gates(self) -> tuple[str, ...]:
        """The last may have predictors."""
        return ("initial", "transition") if self.is_chain else ("weights",)

    @cached_property
    def shares(self) -> list[str]:
        """The parameters that are rows of probabilities."""
        gates = self.gates[: len(self.gates) - (self.n_gate_predictors is not None)]
        return [*gates, *["probabilities"] * any(column.is_categorical for column in self.columns)]

    @property
    def is_gaussian(self) -> bool:
        """Whether its classes are plain Gaussians, under any covariance type."""
        column = self.columns[0]
        return column.is_elliptical and not (column.is_heavy or self.is_regression)

    def linked(self, column: Column) -> str:
        """The name here of the parameter on which predictors act."""
        if not self.is_regression:
            return linked_name(column.kinds, False)
        return "logits" if column.is_categorical else "coefficients"

    def ranges(self, column: Column) -> dict[str, Range]:
        """A column's parameters by their names here, the linked one first."""
        found = parameters_of(column.kinds, self.is_regression)
        for name in found.keys() & _OURS:
            raise TypeError(f"{column} has a parameter {name!r}, as the model does; rename it.")
        if self.has_trials and TRIALS in found and not found[TRIALS].link:
            del found[TRIALS]
        own = linked_name(column.kinds, self.is_regression)
        return ({self.linked(column): found.pop(own)} if own else {}) | found

    def takes_trials(self, column: Column) -> bool:
        return TRIALS in parameters_of(column.kinds, False).keys() - self.ranges(column).keys()

    @cached_property
    def own_shapes(self) -> list[dict[str, Shape]]:
        """Those of each column's parameters, for one class."""
        found = {column: self._shapes_of(column) for column in set(self.columns)}
        return [found[column] for column in self.columns]

    def _shapes_of(self, column: Column) -> dict[str, Shape]:
        size = column.size
        shapes: dict[str, Shape] = {
            name: (size,) * len(own.axes) for name, own in self.ranges(column).items()
        }
        linked = self.linked(column)
        if column.is_elliptical:
            shapes |= {linked: (size,), column.matrix_name: (size, size)}
        if self.n_predictors is not None:
            shapes[linked] = (1 + self.n_predictors, *shapes[linked])
        return shapes

    @cached_property
    def sharing(self) -> dict[str, list[int]]:
        """The columns that have each parameter. If there are several, it has an axis for them."""
        found: dict[str, list[int]] = {}
        for number, shapes in enumerate(self.own_shapes):
            for name in shapes:
                found.setdefault(name, []).append(number)
        return found

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """Of all the parameters of one member."""
        n, slopes = self.n_all, self.n_gate_predictors
        found: dict[str, Shape] = {name: (n,) * (1 + (name == "transition")) for name in self.gates}
        if slopes is not None:
            found[self.gates[-1]] = (1 + slopes, *found[self.gates[-1]])
        for name, columns in self.sharing.items():
            own = max(self.own_shapes[number][name] for number in columns)
            found[name] = (self.n_classes, *[len(columns)] * (len(columns) > 1), *own)
        return found | dict.fromkeys(BACKGROUND * self.has_background, (self.n_dims,))

    def blank(self, count: int) -> Values:
        return {name: np.zeros((count, *shape)) for name, shape in self.shapes.items()}

    def of_column(self, values: Mapping[str, np.ndarray], number: int) -> Values:
        """Views of one column's parameters, (..., classes, own axes)."""
        found = {}
        for name, shape in self.own_shapes[number].items():
            columns = self.sharing[name]
            place = [columns.index(number)] * (len(columns) > 1)
            index: Any = ..., *place, *map(slice, shape)
            found[name] = values[name][index]
        return found

    def is_fitted(self, column: Column, name: str) -> bool:
        return bool(self.ranges(column)[name].link) and name not in column.held

    @cached_property
    def n_parameters(self) -> int:
        n, rows = self.n_all, 1 + (self.n_gate_predictors or 0)
        gates = {"weights": rows, "initial": not self.is_stationary, "transition": rows * n}
        total = (n - 1) * sum(gates[name] for name in self.gates if name not in self.held_gates)
        for column, shapes in zip(self.columns, self.own_shapes, strict=True):
            for name, shape in shapes.items():
                count = self.n_classes * math.prod(shape)
                if column.is_elliptical and name == column.matrix_name:
                    count = eigenmodels.n_parameters(self.covariance_type, self.n_classes, shape[0])
                elif column.is_categorical:
                    count -= count // column.size
                total += count * self.is_fitted(column, name)
        return total

    def holding(self, fixed: Any) -> Self:
        """With the parameters that the option `fixed` names held too."""
        if not isinstance(fixed, Iterable):
            raise TypeError(f"fixed is {fixed!r}; pass the name of a parameter, or several.")
        aliases = {"emission" if self.is_chain else "component": [*self.sharing]}
        for plural, name in ("means", "mean"), ("covariances", "covariance"), ("rates", "mean"):
            aliases |= {plural: [name]} if name in self.sharing else {}
        names: set[str] = set()
        for name in [fixed] if isinstance(fixed, str) else fixed:
            checks.require_choice(name, "fixed", *self.gates, *self.sharing, *aliases)
            names.update(aliases.get(name, [name]))
        if not names:
            return self
        columns = tuple(
            replace(column, held=tuple(sorted({*column.held} | (names & shapes.keys()))))
            for column, shapes in zip(self.columns, self.own_shapes, strict=True)
        )
        gates = tuple(name for name in self.gates if name in names.union(self.held_gates))
        return replace(self, columns=columns, held_gates=gates)

    def held_entries(self) -> dict[str, np.ndarray]:
        """Which entries of each parameter no fit changes."""
        found = {name: np.ones(shape, bool) for name, shape in self.shapes.items()}
        for name in self.gates:
            found[name][...] = name in self.held_gates or self.n_all == 1
        if self.n_gate_predictors is not None:  # The references are zero.
            found[self.gates[-1]] |= np.eye(self.n_all, dtype=bool)[
                np.s_[:] if self.is_chain else 0
            ]
        for number, column in enumerate(self.columns):
            for name, view in self.of_column(found, number).items():
                view[...] = not self.is_fitted(column, name)
                if name == "logits":
                    view[..., 0] = True
                if column.is_elliptical and name == column.matrix_name:
                    is_diagonal = eigenmodels.letters(self.covariance_type)[2] == "I"
                    view |= is_diagonal & ~np.eye(column.size, dtype=bool)
        return found
