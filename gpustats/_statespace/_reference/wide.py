"""The wide part of a covariance, W diag(weights) W'. kernels/statespace/wide.cuh says why."""

from typing import NamedTuple

import numpy as np

from gpustats._statespace.records import (
    INFINITE_FROM,
    LOST_IN_ROUNDING,
    MILD_SHRINKAGE,
    NOTICED_SHARE,
    SIGHTINGS,
)

_ROUNDING = 8 * np.finfo(float).eps


def _snapped(total: np.ndarray, size: np.ndarray, share: float = LOST_IN_ROUNDING) -> np.ndarray:
    return np.where(abs(total) <= share * size, 0, total)


def _snapped_product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return _snapped(left @ right, abs(left) @ abs(right))


def _ratio(above: np.ndarray, below: np.ndarray, otherwise: float = 0) -> np.ndarray:
    return np.where(below == 0, otherwise, above / below)


class Wide(NamedTuple):
    """For each task. Its vectors are rows, of shape (1, D). Without weights a task has no part."""

    weights: np.ndarray
    unsettled: np.ndarray
    columns: np.ndarray

    @classmethod
    def factored(cls, covariance: np.ndarray) -> "Wide":
        """Largest pivot first. A state that has no covariance with another is a column at once."""
        count, size, _ = covariance.shape
        tasks, unit = np.arange(count), np.eye(size)
        is_left = (covariance * (1 - unit) != 0).any(axis=2)
        left, columns = covariance, unit * ~is_left[:, None]
        weights = np.maximum(covariance.diagonal(0, 1, 2), 0)[:, None]
        while (has_more := is_left.any(axis=1)).any():
            j = np.where(is_left, left.diagonal(0, 1, 2), -np.inf).argmax(axis=1)
            j = np.where(is_left[tasks, j], j, is_left.argmax(axis=1))
            pivot = np.maximum(left[tasks, j, j], 0)
            column = np.where(is_left, _ratio(left[tasks, :, j], pivot[:, None]), 0)
            own = tasks[has_more], j[has_more]
            weights[:, 0][own], columns.mT[own], is_left[own] = pivot[own[0]], column[own[0]], False
            rest = left - column[..., None] * left[tasks, j][:, None]
            left = _snapped(rest, abs(left), _ROUNDING)
        return cls(weights, np.full_like(weights, SIGHTINGS), columns)

    @property
    def is_there(self) -> np.ndarray:
        return (self.weights != 0).any(axis=(1, 2))

    @property
    def covariance(self) -> np.ndarray:
        return (self.columns * self.weights) @ self.columns.mT

    def predicted(self, transition: np.ndarray) -> "Wide":
        moved = _snapped_product(transition, self.columns)
        return self._replace(columns=np.where(self.weights == 0, 0, moved))

    def without(self, tasks: np.ndarray) -> "Wide":
        return Wide._make(np.where(tasks[:, None, None], 0, own) for own in self)

    def is_harmless(self, plain: np.ndarray, trusts_the_past: np.ndarray) -> np.ndarray:
        """Whether it could join those plain variances without swamping what is to come."""
        is_settled = trusts_the_past & (self.unsettled == 0) & (self.weights < INFINITE_FROM)
        is_large = self.weights * self.columns**2 > MILD_SHRINKAGE * abs(plain[..., None])
        return (is_settled | ~is_large).all(axis=(1, 2))

    def look(self, loading: np.ndarray) -> np.ndarray:
        """A channel's loading on each column."""
        return np.where(self.weights == 0, 0, _snapped_product(loading, self.columns))

    def updated(
        self, seen: np.ndarray, plain: np.ndarray, cross: np.ndarray
    ) -> tuple["Wide", np.ndarray, np.ndarray]:
        """Bierman's update, from the channel's plain variance and covariance with the state.

        Returns the new part, the state's gain, and each column's.
        """
        weighted = self.weights * seen
        shares = weighted * seen
        variances = np.concatenate([plain, shares], axis=2).cumsum(axis=2)
        crosses = np.concatenate([cross, self.columns * weighted], axis=2).cumsum(axis=2)
        gains = _ratio(crosses, variances)
        is_noticed = (seen != 0) & (shares >= NOTICED_SHARE * plain)
        wide = Wide(
            self.weights * _ratio(variances[..., :-1], variances[..., 1:], 1),
            np.where(
                shares > MILD_SHRINKAGE * plain, SIGHTINGS, (self.unsettled - is_noticed).clip(0)
            ),
            _snapped(self.columns - seen * gains[..., :-1], abs(self.columns)),
        )
        return wide, gains[..., -1:], _ratio(weighted, variances[..., 1:])
