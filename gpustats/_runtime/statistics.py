"""What the sufficient statistics of the families that learn by EM have in common."""

from typing import Any, Self

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.arrays import Shape
from gpustats._runtime.batch import Batched, common_labels, labelled


class Additive(Batched):
    """A record of a model, and of NumPy arrays that are sums over the data."""

    model: Any

    @property
    def batch_shape(self) -> Shape:
        return self.model.batch_shape

    def merge(self, other: Self) -> Self:
        """The statistics of both parts of the data. ``+`` and `sum` do the same."""
        checks.require_type(other, "other", type(self), "statistics from the same family")
        if other.batch_shape != self.batch_shape:
            raise ValueError(
                f"The batch shapes differ: {self.batch_shape} and {other.batch_shape}."
            )
        if not _same(self.model, other.model):
            raise ValueError(
                "These statistics were taken under different models. Use one model for a whole "
                "pass over the data, and update it afterwards."
            )
        labels = common_labels(self, other)
        with np.errstate(all="ignore"):
            fields = {
                name: value if name == "model" else value + getattr(other, name)
                for name, value in self._fields().items()
            }
        return labelled(self._unchecked(**fields), labels)

    __add__ = merge

    def __radd__(self, start: object) -> Self:
        return self if type(start) is int and start == 0 else NotImplemented


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Batched):
        return all(map(_same, a._fields().values(), b._fields().values()))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[name], b[name]) for name in a)
    return np.array_equal(a, b, equal_nan=True) if isinstance(a, np.ndarray) else a == b
