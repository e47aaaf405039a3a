"""Finding the scales and the top of a log-likelihood that only noisy filters can evaluate.

Points are (..., K) on the whole line, and `evaluate` takes (..., points, K) of them as one batch.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

Evaluate = Callable[[np.ndarray], np.ndarray]

_REPEATS = 8  # filters at one point
_BEND = 16  # nats of second difference, at which a scale is measured: four standard errors
_NOISES = 30  # Or so many deviations of the noise. Half of that is safe from chance.
_MOST_PROBES, _GROWTH = 24, 16
_MOST_ROUNDS, _CALM_ROUNDS = 8, 3
_PAIRS = 3  # of opposite points in a round, for each coefficient of the quadratic
_MOST_NOISE = 2  # nats. Under more, a point a nat from the top cannot be told from it.
_WIDEST = 2  # for a logarithm or a logit, which is flat towards an estimate on its bound
_LEAST_CURVATURE = 1 / 16  # So a round widens the cloud of points at most fourfold.
_LONGEST_STEP = 4  # in the cloud's deviations
_SMALL_GAIN, _LARGE_GAIN = 0.25, 1  # nats


class Level(NamedTuple):
    """Repeated estimates of the log-likelihood at one point."""

    mean: np.ndarray
    noise: np.ndarray

    @classmethod
    def at(cls, evaluate: Evaluate, point: np.ndarray) -> "Level":
        found = _repeated(evaluate, point)
        return cls(found.mean(axis=-1), found.std(axis=-1, ddof=1))


def _repeated(evaluate: Evaluate, point: np.ndarray) -> np.ndarray:
    return evaluate(point[..., None, :].repeat(_REPEATS, axis=-2))


def log_mean_likelihood(evaluate: Evaluate, point: np.ndarray) -> np.ndarray:
    return logsumexp(_repeated(evaluate, point), axis=-1, b=1 / _REPEATS)


def standard_errors(
    evaluate: Evaluate, point: np.ndarray, level: Level, guesses: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """Of the `wanted` coordinates, each with the others held, from the curvature about the point.

    A step is stretched or shrunk until the second difference stands well above the noise. The
    other coordinates keep their guesses, and so do those that the likelihood does not depend on.
    """
    axes, mean, noise = np.eye(point.shape[-1])[wanted], *(a[..., None] for a in level)
    target = np.maximum(_BEND, _NOISES * noise)
    steps = np.sqrt(target) * guesses[..., wanted]
    short, long = np.zeros_like(steps), np.full_like(steps, np.inf)
    found, searching = guesses[..., wanted], np.isfinite(steps)
    for _ in range(_MOST_PROBES):
        if not searching.any():
            break
        offsets = np.where(searching, steps, 0)[..., None] * axes
        both = evaluate(point[..., None, :] + np.concatenate([offsets, -offsets], axis=-2))
        bends = abs(sum(np.split(both, 2, axis=-1)) - 2 * mean)
        bends = np.where(bends < _NOISES / 2 * noise, 0, np.where(np.isnan(bends), np.inf, bends))
        short, long = np.where(bends < target, steps, short), np.where(bends < target, long, steps)
        factors = np.sqrt(target / bends).clip(1 / _GROWTH, _GROWTH)
        inside = (short < steps * factors) & (steps * factors < long)
        near = (abs(np.log2(factors)) < 1) | (long < 2 * short)
        steps = np.where(inside | (factors == 1), steps * factors, np.sqrt(short * long))
        found = np.where(searching & near, steps / np.sqrt(target), found)
        searching &= ~near
    errors = guesses.copy()
    errors[..., wanted] = found
    return errors


def climb(
    evaluate: Evaluate,
    start: np.ndarray,
    guesses: np.ndarray,
    bounded: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The maximum near `start`, and whether it was reached. `guesses` are of the standard errors.

    Each round fits a quadratic to a cloud of estimates, and takes Newton's step. The next cloud has
    that quadratic's shape, so it learns to lie along a ridge. A gain that could be noise is not
    taken, and then the start itself is returned.
    """
    size, first = start.shape[-1], Level.at(evaluate, start)
    units = standard_errors(evaluate, start, first, guesses, np.ones(size, bool))
    units = np.where(bounded, np.minimum(units, _WIDEST), units)
    leash = np.eye(size) * (bounded * (units / _WIDEST) ** 2)[..., None]
    point, level, frame = start, first, np.broadcast_to(np.eye(size), leash.shape)
    reached, usable = np.zeros(start.shape[:-1], bool), np.isfinite(first.mean)
    calm = np.zeros(reached.shape, int)
    for _ in range(_MOST_ROUNDS):
        if not (climbing := usable & ~reached).any():
            break
        axes = units[..., None] * frame
        slope, curvature, doubt = _quadratic(evaluate, point, axes, level, rng)
        sizes, directions = np.linalg.eigh(curvature + frame.mT @ leash @ frame)
        least = np.maximum(doubt, _LEAST_CURVATURE)[..., None]
        turn = directions / np.sqrt(np.maximum(sizes, least))[..., None, :]
        step = (slope[..., None, :] @ turn)[..., 0, :]
        length = np.linalg.norm(step, axis=-1, keepdims=True)
        step *= _LONGEST_STEP / np.maximum(length, _LONGEST_STEP)
        trial = point + (axes @ turn @ step[..., None])[..., 0]
        found = Level.at(evaluate, trial)

        better = climbing & (found.mean > level.mean - level.noise - _SMALL_GAIN)
        # One calm round is enough if it shows a peak. Otherwise there may be a ridge, which the
        # wider clouds of the next rounds would find, or a shape that no quadratic fits.
        promised, risen = length[..., 0] ** 2 / 2, found.mean - level.mean
        small = (promised < _SMALL_GAIN) | ((promised < _LARGE_GAIN) & (risen < _SMALL_GAIN))
        calm = np.where(small, calm + 1, 0)
        peak = (promised < _SMALL_GAIN) & (sizes > 2 * least).all(axis=-1)
        quiet = level.noise + found.noise < 2 * _MOST_NOISE
        reached |= climbing & quiet & (peak | (calm >= _CALM_ROUNDS))
        point = np.where(better[..., None], trial, point)
        level = Level._make(np.where(better, found, level))
        frame = np.where(better[..., None, None], frame @ turn, frame / 2)
    gained = level.mean - first.mean > _SMALL_GAIN / 2 + (first.noise + level.noise) / 8
    return np.where(gained[..., None], point, start), reached


def _quadratic(
    evaluate: Evaluate, point: np.ndarray, axes: np.ndarray, level: Level, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The gradient and minus the Hessian along `axes`, by least squares over a sphere about the
    point. Also about how far the noise and the misfit may move that matrix's eigenvalues."""
    size = point.shape[-1]
    rows, columns = np.triu_indices(size)
    half = rng.standard_normal((_PAIRS * (size + len(rows)), size))
    half *= np.sqrt(size) / np.linalg.norm(half, axis=1, keepdims=True)
    cloud = np.concatenate([half, -half])
    values = evaluate(point[..., None, :] + cloud @ axes.mT) - level.mean[..., None]
    # A point off a cliff, or one that is impossible, counts as merely bad.
    values = np.nan_to_num(np.fmax(values, -(10 + 5 * size + 5 * level.noise[..., None])))
    design = np.c_[cloud, cloud[:, rows] * cloud[:, columns]]
    coefficients = values @ np.linalg.pinv(design).T
    upper = np.zeros(axes.shape)
    upper[..., rows, columns] = coefficients[..., size:]
    misfit = (values - coefficients @ design.T).std(axis=-1)
    return coefficients[..., :size], -(upper + upper.mT), 2 * misfit * np.sqrt(size / len(cloud))
