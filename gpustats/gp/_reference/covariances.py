"""Covariance functions and their derivatives. The twin of kernels/gp/covariances.cuh.

`evaluate` gives an object with
  value                         the covariances, which broadcast to (tasks, A, B)
  add_gradient(weights, sums)   sums[:, i] += the sum of weights * dk / dlog(hyperparameter i)
  slope(column)                 dk / da[column]
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from gpustats.gp._records import Form, Leaf, Node

_PAIRS_FOR_A_LOOP = 2048  # With fewer, a call for each task costs more than whole arrays do.
_FARTHEST = 1e30  # Keeps a correlation of zero times a power of the distance zero.


class Pairs(NamedTuple):
    a: np.ndarray  # (tasks, A, D)
    b: np.ndarray  # (tasks, B, D)
    same: Any  # which are one observation; it broadcasts to (A, B)


def evaluate(form: Form, priors: np.ndarray, pairs: Pairs) -> Any:
    if isinstance(form, Node):
        sides = evaluate(form.left, priors, pairs), evaluate(form.right, priors, pairs)
        return (_Plus if form.kind == "Plus" else _Times)(*sides)
    return _KINDS.get(form.kind, _Radial)(form, priors, pairs)


def _total(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("tij,tij->t", a, b)  # Axes of 1 broadcast.


class _Plus:
    def __init__(self, left: Any, right: Any) -> None:
        self.value, self._left, self._right = left.value + right.value, left, right

    def add_gradient(self, weights: np.ndarray, sums: np.ndarray) -> None:
        self._left.add_gradient(weights, sums)
        self._right.add_gradient(weights, sums)

    def slope(self, column: int) -> np.ndarray:
        return self._left.slope(column) + self._right.slope(column)


class _Times:
    def __init__(self, left: Any, right: Any) -> None:
        self.value, self._left, self._right = left.value * right.value, left, right

    def add_gradient(self, weights: np.ndarray, sums: np.ndarray) -> None:
        self._left.add_gradient(weights * self._right.value, sums)
        self._right.add_gradient(weights * self._left.value, sums)

    def slope(self, column: int) -> np.ndarray:
        left, right = self._left, self._right
        return left.slope(column) * right.value + left.value * right.slope(column)


class _Flat:
    """A constant or white noise, and what the others start from."""

    def __init__(self, leaf: Leaf, priors: np.ndarray, pairs: Pairs) -> None:
        self._leaf, self._priors, self._pairs = leaf, priors, pairs
        self._columns = leaf.columns or range(pairs.a.shape[2])
        self.value = self._correlation() * self._own(0)

    def _correlation(self) -> Any:
        return self._pairs.same if self._leaf.kind == "white" else 1

    def _place(self, which: int, i: int = 0) -> int:
        places = self._leaf.places[which]
        return places[i % len(places)]

    def _own(self, which: int, i: int = 0) -> np.ndarray:
        return self._priors[:, self._place(which, i), None, None]

    def _sides(self, i: int) -> tuple[np.ndarray, np.ndarray]:
        column = self._columns[i]
        return self._pairs.a[:, :, None, column], self._pairs.b[:, None, :, column]

    def add_gradient(self, weights: np.ndarray, sums: np.ndarray) -> None:
        sums[:, self._place(0)] += _total(weights, self.value)
        for place, amount in self._other_sums(weights):
            sums[:, place] += amount

    def _other_sums(self, weights: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        return iter(())

    def slope(self, column: int) -> Any:
        return self._slope(self._columns.index(column)) if column in self._columns else 0

    def _slope(self, i: int) -> Any:
        return 0


class _Radial(_Flat):
    def _squared_step(self, i: int) -> np.ndarray:
        step = np.subtract(*self._sides(i))
        step *= self._own(1, i)
        return np.square(step, out=step)

    def _squared_distances(self) -> np.ndarray:
        (a, b, _), count = self._pairs, len(self._columns)
        if count == 1 or a.shape[1] * b.shape[1] * count < _PAIRS_FOR_A_LOOP or not len(a):
            total = self._squared_step(0)
            for i in range(1, count):
                total += self._squared_step(i)
            return total
        a, b = (side.take(self._columns, axis=2) for side in (a, b))
        scales = np.nan_to_num(self._priors[:, self._leaf.places[1]]) ** 2
        total = np.empty((len(a), a.shape[1], b.shape[1]))
        for task, own in enumerate(scales):
            cdist(a[task], b[task], "sqeuclidean", out=total[task], w=own if len(own) > 1 else None)
        if scales.shape[1] == 1:
            total *= scales[..., None]
        return total

    def _correlation(self) -> np.ndarray:
        squared = self._squared = self._squared_distances()
        kind = self._leaf.kind
        if not squared.max(initial=0) <= _FARTHEST:
            np.minimum(squared, _FARTHEST, out=squared)
        if kind == "rbf":
            power = -0.5 * squared
            return np.exp(power, out=power)
        if kind == "rational_quadratic":
            self._ratio = squared / (2 * self._own(2))
            self._power = -self._own(2) * np.log1p(self._ratio)
            return np.exp(self._power)
        r = self._r = np.sqrt(int(kind[-1]) * squared)
        tail = self._tail = np.exp(-r)
        return (
            tail if kind == "matern1" else tail * (1 + (r if kind == "matern3" else r + r * r / 3))
        )

    def _decay(self) -> np.ndarray:
        """-2 times the derivative by the squared distance."""
        match self._leaf.kind:
            case "rbf":
                return self.value
            case "rational_quadratic":
                return self.value / (1 + self._ratio)
            case "matern1":
                return self.value / np.where(self._r > 0, self._r, np.inf)
            case "matern3":
                return 3 * self._own(0) * self._tail
        return 5 / 3 * self._own(0) * (1 + self._r) * self._tail

    def _other_sums(self, weights: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        decays, places = weights * self._decay(), self._leaf.places[1]
        along = _total(decays, self._squared)
        for i, place in enumerate(places):
            yield place, _total(decays, self._squared_step(i)) if len(places) > 1 else along
        if self._leaf.kind == "rational_quadratic":
            yield self._place(2), along / 2 + _total(weights * self.value, self._power)

    def _slope(self, i: int) -> np.ndarray:
        return -self._decay() * np.subtract(*self._sides(i)) * self._own(1, i) ** 2


class _Periodic(_Flat):
    def _cycles(self, i: int) -> np.ndarray:
        return np.subtract(*self._sides(i)) * self._own(2, i)

    def _wave(self, i: int, harmonic: int) -> np.ndarray:
        cycles = self._cycles(i)
        return np.sin(harmonic * np.pi * (cycles - np.rint(cycles)))

    def _exponent(self, i: int) -> np.ndarray:
        return 2 * (self._wave(i, 1) * self._own(1, i)) ** 2

    def _steepness(self, i: int) -> np.ndarray:
        """The exponent's derivative by the cycles."""
        return 2 * np.pi * self._own(1, i) ** 2 * self._wave(i, 2)

    def _correlation(self) -> np.ndarray:
        return np.exp(-sum(map(self._exponent, range(len(self._columns)))))

    def _other_sums(self, weights: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        weights = weights * self.value
        for i in range(len(self._columns)):
            yield self._place(1, i), 2 * _total(weights, self._exponent(i))
            yield self._place(2, i), _total(weights, self._steepness(i) * self._cycles(i))

    def _slope(self, i: int) -> np.ndarray:
        return -self.value * self._steepness(i) * self._own(2, i)


class _Linear(_Flat):
    def _correlation(self) -> np.ndarray:
        scales = self._priors[:, None, self._leaf.places[1]]
        self._a, self._b = (side.take(self._columns, axis=2) * scales for side in self._pairs[:2])
        return self._a @ self._b.mT

    def _other_sums(self, weights: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        by_column = (-2 * self._own(0) * self._a * (weights @ self._b)).sum(axis=1)
        return ((self._place(1, i), amount) for i, amount in enumerate(by_column.T))

    def _slope(self, i: int) -> np.ndarray:
        return self._own(0) * self._sides(i)[1] * self._own(1, i) ** 2


_KINDS = {"constant": _Flat, "white": _Flat, "periodic": _Periodic, "linear": _Linear}
