"""Resampling in NumPy. kernels/smc/resampling.cuh has the method."""

import functools

import numpy as np

from gpustats._runtime import philox
from gpustats._runtime.arrays import FLOAT64
from gpustats._runtime.pieces import Piece
from gpustats.smc._records import METHODS

_LOWEST = np.finfo(FLOAT64).min


def normalise(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Normalises in place. Returns the weights, and the log of their former total.

    Log weights of -inf stay so, and NaN stays with the particles that caused it.
    """
    peak = np.fmax.reduce(log_weights, axis=1, keepdims=True, initial=_LOWEST)
    log_weights -= peak
    weights = np.exp(log_weights)
    total = weights.sum(axis=1, keepdims=True)
    weights *= 1 / total
    log_weights -= np.log(np.fmax(total, 1))
    return weights, (peak + np.log(total))[:, 0]


def resample(piece: Piece, log_weights: np.ndarray, method: int, key: np.uint64) -> np.ndarray:
    """Rows whose weights are unusable keep their particles."""
    weights, log_totals = normalise(log_weights.astype(FLOAT64))
    usable = np.flatnonzero(np.isfinite(log_totals))
    ancestors = np.tile(np.arange(log_weights.shape[1]), (piece.count, 1))
    resampler = Resampler(
        method, key, piece.first_member + np.arange(piece.count), np.zeros((1, 1), int)
    )
    ancestors[usable] = resampler.ancestors(weights[usable], usable, 0)
    return ancestors


class Resampler:
    """For some members, whose (B or 1, T) `steps` count the draws."""

    def __init__(self, method: int, key: np.uint64, members: np.ndarray, steps: np.ndarray) -> None:
        self._method, self._key, self._members = METHODS[method], key, members[:, None]
        self._steps = np.broadcast_to(steps, (len(members), steps.shape[1]))

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        words = philox.planes_at(self._key, self._members, 0, self._steps, philox.Site.RESAMPLING)
        return philox.uniform(words[0])

    def ancestors(self, weights: np.ndarray, chosen: np.ndarray, i: int) -> np.ndarray:
        """From the normalised weights of the chosen members at step i."""
        n_particles = weights.shape[1]
        if self._method == "systematic":
            running = _running_sums(weights, 2.0**62)
            scale = n_particles * (1 + 2.0**-50) / running[:, -1:]
            return _spread((running * scale + self._offsets[chosen, i, None]).astype(np.int64))

        slots, steps = np.arange(n_particles), self._steps[chosen, i, None]
        words = philox.planes_at(
            self._key, self._members[chosen], slots, steps, philox.Site.RESAMPLING
        )
        places = philox.fine_uniform(words[0], words[1])
        if self._method == "stratified":
            places = (slots + places) / n_particles
        if self._method != "residual":
            return _search(_running_sums(weights, 2.0**62), places)
        copies = np.floor(n_particles * weights + 2.0**-31)
        rest, certain = np.maximum(n_particles * weights - copies, 0), _running_sums(copies, 1)
        drawn = _search(_running_sums(rest, 2.0**32), places)
        return np.where(slots < certain[:, -1:], _spread(certain), drawn)


def _running_sums(weights: np.ndarray, unit: float) -> np.ndarray:
    return (weights * unit).astype(np.int64).cumsum(axis=1)


def _spread(ends: np.ndarray) -> np.ndarray:
    """The ancestors, from where each particle's offspring end."""
    count, size = ends.shape
    marks = np.minimum(ends, size) + (size + 1) * np.arange(count)[:, None]
    passed = np.bincount(marks.ravel(), minlength=count * (size + 1)).reshape(count, size + 1)
    return passed[:, :-1].cumsum(axis=1)


def _search(running: np.ndarray, places: np.ndarray) -> np.ndarray:
    """In each row, the first running sum that is above each of those shares of its total."""
    totals = running[:, -1:]
    teeth = np.minimum((places * totals).astype(np.int64), totals - 1)
    found = [row.searchsorted(own, "right") for row, own in zip(running, teeth, strict=True)]
    return np.array(found, np.int64).reshape(running.shape)
