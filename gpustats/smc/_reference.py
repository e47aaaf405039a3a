"""The primitives of `smc` in NumPy. They know a model only by the three methods of Dynamics."""

import functools
from typing import Any

import numpy as np

from gpustats._core import philox
from gpustats._core.arrays import FLOAT64
from gpustats._core.pieces import Piece
from gpustats.smc._linear_gaussian import Dynamics, dynamics_of
from gpustats.smc._records import INITIAL_STEP, Run, Settings


def tables(dtype: np.dtype) -> tuple[Any, ...]:
    """How to build the form of the model that `advance` takes."""
    return (dynamics_of,)


def scratch_bytes(settings: Settings, observation_size: int, dtype: np.dtype) -> int:
    return 96 * settings.n_particles * (settings.state_size + observation_size + 3)


def advance(
    piece: Piece,
    settings: Settings,
    model: Dynamics,
    observations: np.ndarray,
    particles: np.ndarray | None = None,
    log_weights: np.ndarray | None = None,
) -> Run:
    """Filter the observations, starting from the given particles or else from the initial state."""
    dtype, n_steps = observations.dtype, observations.shape[1]
    shape = piece.count, settings.n_particles
    if particles is None or log_weights is None:
        particles = model.initial(functools.partial(_normals, piece, settings, INITIAL_STEP))
        log_weights = np.zeros(shape)
    log_weights, _ = _normalise(np.broadcast_to(log_weights, shape))

    log_likelihood, ess = np.zeros(piece.count), np.empty((piece.count, n_steps), dtype)
    means, variances = np.empty((2, piece.count, n_steps, settings.state_size), dtype)
    for i in range(n_steps):
        t = settings.first_step + i
        particles = model.transition(particles, functools.partial(_normals, piece, settings, t))
        log_weights += model.log_weights(particles, observations[:, i])
        log_weights[~np.isfinite(particles).all(axis=2)] = np.nan
        log_weights, log_total = _normalise(log_weights)
        log_likelihood += log_total

        weights = np.exp(log_weights)[:, None]
        weights /= weights.sum(axis=2, keepdims=True)  # NaN if no particle has any weight
        mean = weights @ particles
        means[:, i], variances[:, i] = mean[:, 0], (weights @ (particles - mean) ** 2)[:, 0]
        ess[:, i] = size = 1 / (weights**2).sum(axis=(1, 2))

        low = np.flatnonzero(size < settings.resample_below)
        ancestors = _systematic(weights[low, 0], _offsets(piece, settings.key, t)[low])
        particles[low] = particles[low[:, None], ancestors]
        log_weights[low] = -np.log(settings.n_particles)

    if not settings.keep_particles:
        return Run(log_likelihood, means, variances, ess, None, None)
    cloud = particles.astype(dtype), log_weights.astype(dtype)
    return Run(log_likelihood, means, variances, ess, *cloud)


def resample(piece: Piece, log_weights: np.ndarray, key: np.uint64) -> np.ndarray:
    """Systematic ancestors. Rows whose weights are unusable keep their particles."""
    log_weights, log_totals = _normalise(log_weights)
    usable = np.isfinite(log_totals)
    ancestors = np.tile(np.arange(log_weights.shape[1]), (piece.count, 1))
    ancestors[usable] = _systematic(np.exp(log_weights[usable]), _offsets(piece, key, 0)[usable])
    return ancestors


def _normals(piece: Piece, settings: Settings, t: int, size: int) -> np.ndarray:
    sites = philox.Site.PARTICLE + np.arange(-(-size // 4))
    words = philox.draw_words(
        settings.key, piece, np.arange(settings.n_particles)[:, None], t, sites
    )
    words = words.reshape(piece.count, settings.n_particles, 4 * len(sites))
    return philox.normal(words[..., : size + size % 2])[..., :size]


def _offsets(piece: Piece, key: np.uint64, t: int) -> np.ndarray:
    return philox.uniform(philox.draw_words(key, piece, 0, t, philox.Site.RESAMPLING)[:, :1])


def _normalise(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normalised log weights, and the log of their former total. Zero weights stay zero."""
    log_weights = log_weights.astype(FLOAT64)
    peak = np.maximum(log_weights.max(axis=1, keepdims=True), -np.finfo(FLOAT64).max)
    log_total = np.log(np.exp(log_weights - peak).sum(axis=1, keepdims=True))
    return log_weights - peak - np.where(log_total < -1, 0, log_total), (peak + log_total)[:, 0]


def _systematic(weights: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Ancestors from normalised (B, P) weights; kernels/smc/systematic.cuh has the method."""
    n_particles = weights.shape[1]
    running = (weights * 2.0**62).astype(np.int64).cumsum(axis=1)
    scale = n_particles * (1 + 2.0**-50) / running[:, -1:]
    ends = np.minimum(running * scale + offsets, n_particles).astype(np.int64)
    counts = np.diff(ends, axis=1, prepend=0)
    parents = np.broadcast_to(np.arange(n_particles), weights.shape)
    return np.repeat(parents.ravel(), counts.ravel()).reshape(weights.shape)
