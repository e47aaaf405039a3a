"""Named numbers, vectors and matrices, laid end to end as a row of numbers."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gpustats._compiler.values import as_traced_array
from gpustats._runtime import checks
from gpustats._runtime.arrays import ArrayLike, Shape
from gpustats._runtime.batch import broadcast_batches


class Variables:
    """The shape of each by name. An entry's label is the name and its index, as in "w[2]"."""

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        self.shapes, self.names = dict(shapes), tuple(shapes)
        ends = list(itertools.accumulate(map(math.prod, self.shapes.values()), initial=0))
        self.size = ends[-1]
        self.places = dict(
            zip(shapes, itertools.starmap(slice, itertools.pairwise(ends)), strict=True)
        )

    @classmethod
    def of_labels(cls, labels: Iterable[str]) -> "Variables":
        """From the labels of all the entries, in order."""
        shapes = {}
        for name, _, index in (label.rstrip("]").partition("[") for label in labels):
            shapes[name] = tuple(int(i) + 1 for i in index.split(", ") if i)
        return cls(shapes)

    @functools.cached_property
    def labels(self) -> tuple[str, ...]:
        return tuple(label for name in self.names for label in self.labels_of(name))

    def labels_of(self, name: str) -> list[str]:
        return [checks.entry(name, index) for index in np.ndindex(self.shapes[name])]

    def require(self, names: Iterable[str], where: str) -> None:
        """That they are all among these parameters. `where` is the argument that has them."""
        for name in names:
            if name not in self.names:
                known = ", ".join(self.names) or "none"
                raise ValueError(f"{where} names {name!r}, but the model's parameters are {known}.")

    def joined(self, values: Mapping[str, ArrayLike]) -> np.ndarray:
        """(..., size) from a value for each name, with its shape after any batch axes."""
        batches = {}
        for name, shape in self.shapes.items():
            if shape:
                checks.require_trailing(np.asarray(values[name]), name, shape, "to match shapes")
            batches[name] = np.shape(values[name])[: np.ndim(values[name]) - len(shape)]
        rows = np.empty((*broadcast_batches(**batches), self.size))
        for name, view in self.split(rows).items():
            view[...] = values[name]
        return rows

    def split(self, rows: Any) -> dict[str, Any]:
        """Views by name of (..., size) rows."""
        return {
            name: rows[..., self.places[name]].reshape(rows.shape[:-1] + shape)
            for name, shape in self.shapes.items()
        }

    def traced(self, entries: Sequence[Any]) -> dict[str, Any]:
        """Each as a traced function gets it, from all their entries."""
        return {name: value[()] for name, value in self.split(as_traced_array(entries)).items()}
