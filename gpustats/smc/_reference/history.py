"""What is made from a filter's history, in NumPy: quantiles, and paths drawn backwards."""

from typing import Any

import numpy as np

from gpustats._runtime import philox, pieces
from gpustats._runtime.pieces import Piece
from gpustats.smc._records import Paths, Run, Settings
from gpustats.smc._reference.dynamics import dynamics_of
from gpustats.smc._reference.filtering import step_numbers


def quantiles(run: Run, levels: np.ndarray) -> np.ndarray:
    """The smallest value at which the running weight reaches each level: (B, T, Q, D)."""
    values = np.ascontiguousarray(run.past_particles.mT)
    weights = (np.exp(run.past_log_weights.astype(float)) * 2.0**62).astype(np.int64)
    order = values.argsort(axis=-1)
    running = np.take_along_axis(weights[:, :, None], order, axis=-1).cumsum(axis=-1)
    found = np.empty((*values.shape[:2], len(levels), values.shape[2]), values.dtype)
    for q, level in enumerate(levels):
        targets = np.maximum((level * (1 - 2.0**-44) * running[..., -1:]).astype(np.int64), 1)
        chosen = np.take_along_axis(order, (running >= targets).argmax(-1, keepdims=True), axis=-1)
        found[:, :, q] = np.take_along_axis(values, chosen, axis=-1)[..., 0]
    found[~np.isfinite(run.step_log_likelihood)] = np.nan
    return found


def paths(
    piece: Piece,
    settings: Settings,
    density: Any,
    data: np.ndarray,
    step_ranges: np.ndarray | None,
    run: Run,
    n_paths: int,
) -> Paths:
    """By the transition's density, or along the ancestors if that is None."""
    count, n_steps, n_particles, size = run.past_particles.shape
    members, steps = np.arange(count)[:, None], step_numbers(settings, step_ranges, n_steps)
    lengths = np.full((count, 1), n_steps) if step_ranges is None else step_ranges[:, 1:]
    dynamics = density and dynamics_of(settings.structure, density, data, steps[:, :-1])
    at_once = pieces.CPU_PIECE_BYTES // (16 * max(count, 1) * n_particles * size)

    drawn = np.empty((count, n_steps, n_paths, size), run.past_particles.dtype)
    chosen = np.where(np.isfinite(run.log_likelihood), 0, -1)[:, None].repeat(n_paths, axis=1)
    for i in reversed(range(n_steps)):
        cloud = run.past_particles[:, i]
        log_weights = run.past_log_weights[:, i, None].astype(float)
        counter = (
            piece.first_member + members,
            np.arange(n_paths),
            steps[:, i, None],
            philox.Site.PATH,
        )
        words = philox.planes_at(settings.key, *counter)
        places = philox.fine_uniform(words[0], words[1])
        found = run.ancestors[members, i, chosen].astype(np.int64)
        for span in pieces.spans(n_paths, at_once):
            if dynamics and i + 1 < n_steps:
                pair = drawn[:, i + 1, span].mT.astype(float), cloud.mT.astype(float)
                scores = log_weights + dynamics.log_density(*pair, i + 1)
                found[:, span] = _choose(scores, places[:, span])
            if (last := lengths[:, 0] == i + 1).any():
                found[last, span] = _choose(log_weights[last], places[last, span])
        chosen = np.where((chosen >= 0) & (i < lengths), found, chosen)
        drawn[:, i] = np.where(chosen[..., None] < 0, np.nan, cloud[members, chosen])
    mean, variance = drawn.mean(axis=2, dtype=float), drawn.var(axis=2, dtype=float)
    return Paths(drawn, mean.astype(drawn.dtype), variance.astype(drawn.dtype), chosen)


def _choose(scores: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The first particle at which the running sum of exp(scores) passes that share; else -1."""
    running = np.exp(scores - scores.max(axis=-1, keepdims=True)).cumsum(axis=-1)
    past = running > places[..., None] * running[..., -1:]
    return np.where(past[..., -1], past.argmax(axis=-1), -1)
