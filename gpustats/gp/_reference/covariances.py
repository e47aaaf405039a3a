"""Sums and products of covariances, with their derivatives. The twin of kernels/gp/covariances.cuh.

`evaluate` gives an object with
  value                         the covariances, which broadcast to (tasks, A, B)
  add_gradient(weights, sums)   sums[:, i] += the sum of weights * dk / dlog(hyperparameter i)
  slope(column)                 dk / da[column]
"""

from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from gpustats._compiler.playback import Playback
from gpustats.gp._correlation import Pairs
from gpustats.gp._records import Leaf, Node, Structure

_PAIRS_FOR_A_LOOP = 2048  # With fewer, a call for each task costs more than whole arrays do.


def evaluate(
    structure: Structure, priors: np.ndarray, pairs: Pairs, for_gradient: bool = False
) -> Any:
    if isinstance(structure, Node):
        sides = (evaluate(side, priors, pairs, for_gradient) for side in structure[1:])
        return (_Plus if structure.kind == "Plus" else _Times)(*sides)
    return _Scaled(structure, priors, pairs, for_gradient)


def _total(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The sum of their product over the last two axes. Axes of 1 broadcast."""
    return np.einsum("...ij,...ij->...", a, b)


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


class _Scaled:
    """A variance times a traced correlation."""

    def __init__(self, leaf: Leaf, priors: np.ndarray, pairs: Pairs, for_gradient: bool) -> None:
        self._leaf, self._correlation = leaf, leaf.correlation
        if leaf.columns:
            a, b = (side.take(leaf.columns, axis=2) for side in pairs[:2])
            pairs = Pairs(a, b, pairs.same)
        first = leaf.places[0].start
        self._variance = priors[:, first, None, None]
        own = priors[:, first + 1 : first + 1 + self._correlation.size]
        later = self._correlation.gradient_factors if for_gradient else ()
        known = self._whole_sums(priors, pairs)
        self._playback = self._correlation.playback(own, pairs, known, later)
        self.value = self._variance * self._playback[self._correlation.value]

    def _whole_sums(self, priors: np.ndarray, pairs: Pairs) -> dict[int, np.ndarray]:
        """The sums over the columns for which SciPy or BLAS is quicker than a playback."""
        (a, b, _), correlation, found = pairs, self._correlation, {}
        if (places := self._leaf.places_of("lengthscale")) is None:
            return {}
        scales, size = priors[:, places.start : places.stop], a.shape[1] * b.shape[1] * a.shape[2]
        if correlation.dot_product is not None:
            found[correlation.dot_product] = (a * scales[:, None]) @ (b * scales[:, None]).mT
        if (
            correlation.squared_distance is not None
            and a.shape[2] > 1
            and size >= _PAIRS_FOR_A_LOOP
        ):
            found[correlation.squared_distance] = _squared_distances(a, b, np.nan_to_num(scales))
        return found

    def add_gradient(self, weights: np.ndarray, sums: np.ndarray) -> None:
        correlation, (variance, *others) = self._correlation, self._leaf.places
        sums[:, variance.start] += _total(weights, self.value)
        playback = self._playback.given({correlation.weight: weights * self._variance})
        for places, index in zip(others, correlation.gradient, strict=True):
            sums[:, places.start : places.stop] += self._summed(playback, index).T

    def _summed(self, playback: Playback, index: int) -> np.ndarray:
        """(1 or D, tasks): a node's sum over the pairs. A last product is never stored."""
        if len(factors := self._correlation.factors_of(index)) == 2:
            found = self._totals(playback, factors, _total)
            if not np.isnan(found).any():
                return found
        return self._totals(playback, (index,), lambda own: np.atleast_3d(own).sum(axis=(-2, -1)))

    def _totals(self, playback: Playback, indices: tuple[int, ...], total: Any) -> np.ndarray:
        if any(self._correlation.tape.nodes[index].on_axis for index in indices):
            return np.concatenate([total(*values) for values in playback.along(indices)])
        return total(*[playback[index] for index in indices])[None]

    def slope(self, column: int) -> Any:
        columns, slope = self._leaf.columns, self._correlation.slope
        if columns and column not in columns:
            return 0
        return self._variance * self._playback.at(
            slope, columns.index(column) if columns else column
        )


def _squared_distances(a: np.ndarray, b: np.ndarray, scales: np.ndarray) -> np.ndarray:
    total = np.empty((len(a), a.shape[1], b.shape[1]))
    for task, own in enumerate(scales**2):
        cdist(a[task], b[task], "sqeuclidean", out=total[task], w=own if len(own) > 1 else None)
    if scales.shape[1] == 1:
        total *= scales[..., None] ** 2
    return total
