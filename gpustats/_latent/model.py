"""What the general models of `mixture` and `hmm` share: an outline, and parameters by name."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, TypeGuard

import numpy as np

from gpustats._latent import packing
from gpustats._latent.outline import BACKGROUND, TRIALS, Column, Outline, Values, is_multivariate
from gpustats._latent.structure import structure_of
from gpustats._runtime import checks, display, summaries
from gpustats._runtime.arrays import Shape
from gpustats._runtime.batch import Batched, Parameters, broadcast_batches
from gpustats._runtime.labels import NO_LABELS
from gpustats.distributions import Categorical, Distribution, Family, Regression
from gpustats.distributions._gaussian import factors
from gpustats.distributions._gaussian.covariances import COVARIANCE_AXES, Covariances
from gpustats.distributions.regression import Kinds, build, taken_apart

_MOST_SHOWN = 24  # numbers in a repr

Part = Distribution | Regression
Parts = Part | tuple[Part, ...]


def are_distributions(value: Any) -> TypeGuard[Parts]:
    first = value[0] if isinstance(value, tuple | list) and value else value
    return isinstance(first, Part)


@dataclass(frozen=True, eq=False, init=False)
class LatentModel(Parameters):
    parameters: Values
    outline: Outline

    @classmethod
    def _of(
        cls, outline: Outline, values: Mapping[str, np.ndarray], shape: Shape | None = None
    ) -> Self:
        """From values that are valid or NaN. With a `shape`, they are a flat batch."""
        own = {name: values[name] for name in outline.shapes}
        if shape is not None:
            own = {name: array.reshape(shape + array.shape[1:]) for name, array in own.items()}
        return cls._unchecked(parameters=own, outline=outline)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        for array in fields.get("parameters", {}).values():
            array.flags.writeable = False
        super().__setstate__(fields)

    def _build(self, outline: Outline, values: Values, parts: Parts, name: str) -> None:
        """From the gates and any background, and the distributions that the user calls `name`."""
        each = tuple(parts) if isinstance(parts, tuple | list) else (parts,)
        for part in each:
            checks.require_type(
                part, name, Part, "a distribution such as Gamma(2, [1, 5]), or a tuple of them"
            )
        counts = {part.n_predictors if isinstance(part, Regression) else None for part in each}
        if len(counts) != 1:
            raise ValueError(
                f"Either each of {name} is a Regression on the same predictors, or none is."
            )
        described = [_described(part) for part in each]
        outline = replace(
            outline, columns=tuple(own[0] for own in described), n_predictors=counts.pop()
        )
        outline = checked(
            replace(outline, style="tuple") if isinstance(parts, tuple | list) else outline, name
        )
        shapes = {
            key: own.shape[: own.ndim - len(outline.shapes[key])] for key, own in values.items()
        }
        for i, part in enumerate(each):
            if part.batch_shape[-1:] not in ((), (1,), (outline.n_classes,)):
                raise ValueError(
                    f"{name} has batch shape {part.batch_shape}; its last axis must be that of the "
                    f"{outline.n_classes} classes. Several columns make a tuple."
                )
            shapes[f"{name}[{i}]"] = part.batch_shape[:-1]
        batch = broadcast_batches(**shapes)
        found = {key: np.zeros(batch + shape) for key, shape in outline.shapes.items()}
        for key, own in values.items():
            found[key][...] = own
        for number, (column, given) in enumerate(described):
            for key, view in outline.of_column(found, number).items():
                view[...] = given.get(key, given.get("coefficients"))
                if column.is_elliptical and key == column.matrix_name:
                    factors.as_covariances(view, key, column.size, "")
        self.__setstate__({"parameters": found, "outline": outline})

    @property
    def batch_shape(self) -> Shape:
        name = self.outline.gates[0]
        shape = self.parameters[name].shape
        return shape[: len(shape) - len(self.outline.shapes[name])]

    @property
    def n_dims(self) -> int:
        return self.outline.n_dims

    @property
    def n_parameters(self) -> int:
        """The number of free parameters of one member."""
        return self.outline.n_parameters

    @property
    def covariance_type(self) -> str | None:
        """None unless the distribution is the multivariate normal or t."""
        return self.outline.covariance_type if self.outline.columns[0].is_elliptical else None

    @property
    def failed(self) -> np.ndarray:
        """Which members a fit failed for. Their parameters, and all results from them, are NaN."""
        own = self.parameters[self.outline.gates[0]]
        return np.isnan(
            own.reshape(*self.batch_shape, math.prod(own.shape[len(self.batch_shape) :]))[..., 0]
        )

    def _parts(self) -> Parts:
        """The distributions. With a row's own trials, they show n = 1."""
        outline, found = self.outline, list[Part]()
        for number, column in enumerate(outline.columns):
            own = (
                outline.of_column(self.parameters, number) | {TRIALS: np.ones(())}
                if outline.takes_trials(column)
                else outline.of_column(self.parameters, number)
            )
            with np.errstate(all="ignore"):
                if outline.is_regression:
                    found.append(
                        Regression._unchecked(
                            Family(column.kinds, {}), own.pop(outline.linked(column)), **own
                        )
                    )
                else:
                    found.append(build(column.kinds, False, own, False))
        return tuple(found) if len(found) > 1 or outline.style == "tuple" else found[0]

    def _flat(self) -> Values:
        count = math.prod(self.batch_shape)
        return {
            name: self.parameters[name].reshape(count, *shape)
            for name, shape in self.outline.shapes.items()
        }

    def _points(self) -> np.ndarray:
        found = self._derive(points_of)
        return found.reshape(math.prod(self.batch_shape), found.shape[-1])

    def _map(self, function: Callable[..., np.ndarray], *others: Self) -> Self:
        found = {
            name: function(own, *(o.parameters[name] for o in others))
            for name, own in self.parameters.items()
        }
        return self._of(self.outline, found)

    def _with(self, outline: Outline) -> Self:
        return self if outline == self.outline else self._of(outline, self.parameters)

    def _typed_covariances(self, matrices: np.ndarray) -> np.ndarray:
        """A matrix for each class, in the shape of the usual covariance type."""
        kind = self.outline.covariance_type
        layout = Covariances(
            self.outline.n_classes, self.n_dims, kind if kind in COVARIANCE_AXES else "full"
        )
        return layout.as_covariances(
            factors.diagonal(matrices) if layout.diagonal else matrices
        ).copy()

    @property
    def _is_plain(self) -> bool:
        """Whether nothing but its distributions sets it apart from the family's `Model`."""
        outline = self.outline
        has_predictors = outline.is_regression or outline.n_gate_predictors is not None
        is_usual = outline.covariance_type in COVARIANCE_AXES and not outline.columns[0].held
        return is_usual and not (
            has_predictors or outline.has_offset or outline.has_background or outline.is_stationary
        )

    def _columns(
        self, record: Batched, values: Mapping[str, np.ndarray] | None = None
    ) -> summaries.Table:
        """For a record's table."""
        outline, labels, table = self.outline, record._labels or NO_LABELS, summaries.Table()
        for name, own in (values or self.parameters).items():
            axes: list[Any] = [None] * len(outline.shapes[name])
            numbers = outline.sharing.get(name, [])
            column = outline.columns[numbers[0] if numbers else 0]
            if name in BACKGROUND:
                axes = [labels.columns]
            elif len(numbers) > 1:
                axes[1] = [labels.columns[i] if labels.columns else i for i in numbers]
            elif numbers and column.size:
                names = labels.symbols if column.is_categorical else labels.columns
                axes[1:] = [names] * (len(axes) - 1)
            if name in ("coefficients", "logits"):
                axes[1 + (len(numbers) > 1)] = _terms(labels.predictors, outline.n_predictors)
            elif name == outline.gates[-1] and outline.n_gate_predictors is not None:
                axes[0] = _terms(labels.gate_predictors, outline.n_gate_predictors)
            symmetric = column.is_elliptical and name == column.matrix_name
            table |= summaries.entries(record, name, own, *axes, symmetric=symmetric)
        return table

    def __repr__(self) -> str:
        names = [str(column) for column in self.outline.columns]
        kinds = ", ".join(names) if len({*names}) > 1 else names[0]
        shown = {"distributions": kinds[:120], "covariance_type": self.covariance_type}
        is_small = sum(own.size for own in self.parameters.values()) <= _MOST_SHOWN
        values = self.parameters if is_small else {"parameters": [*self.parameters]}
        return display.record(type(self), self._heading() | shown | values)


def _terms(names: Sequence[str] | None, count: int | None) -> list[Any]:
    return ["intercept", *(names or range(count or 0))]


def points_of(model: LatentModel) -> np.ndarray:
    """With the batch axes. Ask for them through `derive`, which keeps them."""
    structure = structure_of(model.outline)
    return packing.pack(structure, model._flat()).reshape(*model.batch_shape, structure.size)


def _described(part: Part) -> tuple[Column, dict[str, Any]]:
    if isinstance(part, Regression):
        kinds, values = part.family.kinds, part.others | {"coefficients": part.coefficients}
        is_wide = kinds[-1] is Categorical or kinds[-1]._is_elliptical
        return Column(kinds, size=part.coefficients.shape[-1] * is_wide), values
    kinds, values = taken_apart(part)
    if kinds[-1] is Categorical:
        return Column(kinds, size=values["probabilities"].shape[-1]), values
    if is_multivariate(kinds) and not part.event_shape:
        raise TypeError(
            f"{type(part).__name__} has vectors as parameters, so it must set its event_shape."
        )
    return Column(kinds, size=math.prod(part.event_shape) * bool(part.event_shape)), values


def checked(outline: Outline, name: str) -> Outline:
    """Refuses what cannot be combined."""
    for column in outline.columns:
        kinds: Kinds = column.kinds
        if is_multivariate(kinds) and len(outline.columns) > 1:
            raise ValueError(
                f"{column} is for a whole row, so it cannot be one of a tuple in {name}."
            )
        if len(kinds) > 1 and (column.is_categorical or is_multivariate(kinds)):
            raise ValueError(
                f"{name} cannot be {column}: only a distribution of one number with no vectors is "
                "wrapped."
            )
        takes_rise = bool(outline.linked(column)) and not (
            column.size and column.width == column.size and not column.is_elliptical
        )
        if outline.is_regression and not (
            takes_rise and any(own.link for own in outline.ranges(column).values())
        ):
            raise ValueError(f"{column} has no parameter on which predictors could act.")
        if outline.has_offset and (column.size or not takes_rise):
            raise ValueError(f"{column} has no parameter on which an offset could act.")
        if outline.has_background and kinds[-1].is_discrete:
            raise ValueError(f"A uniform background needs continuous columns, not {column}.")
    if outline.has_trials and not any(map(outline.takes_trials, outline.columns)):
        raise ValueError(f"trials gives each row's n, which no distribution of {name} has.")
    structure_of(outline)
    return outline


def padded(model: LatentModel, n_classes: int, covariance_type: str) -> Any:
    """With copies of the last class, which nothing leads to."""
    outline = model.outline
    own = np.arange(n_classes).clip(max=outline.n_classes - 1)
    added = np.arange(n_classes) >= outline.n_classes
    every = np.append(own, [outline.n_classes] * outline.has_background).astype(int)
    added = np.append(added, [False] * outline.has_background).astype(bool)
    found = dict(model.parameters)
    for name in outline.sharing:
        found[name] = found[name].take(own, axis=len(model.batch_shape))
    for name in outline.gates:
        array = found[name].take(every, axis=-1)
        array = array.take(every, axis=-2) if name == "transition" else array
        if name != outline.gates[-1] or outline.n_gate_predictors is None:
            found[name] = array * ~added
            continue
        never = np.zeros(array.shape[len(model.batch_shape) :])
        never[0] = -1e4  # exp of it is zero
        found[name] = np.where(
            added & ~np.eye(len(added), dtype=bool)[np.s_[:] if outline.is_chain else 0],
            never,
            array,
        )
    wider = replace(outline, n_classes=n_classes, covariance_type=covariance_type)
    return model._of(wider, found)
