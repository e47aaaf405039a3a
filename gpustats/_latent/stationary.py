"""A chain that starts from its stationary distribution. First rows then inform its moves."""

import numpy as np

from gpustats._latent.structure import Structure

LEAK = 1e-13  # into every state, which makes the distribution unique


def distribution(transitions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The stationary probabilities p, and the matrix F such that ``dp = p dA F``."""
    n = transitions.shape[-1]
    is_sound = np.isfinite(transitions).all(axis=(-2, -1), keepdims=True)
    moves = (np.where(is_sound, transitions, 1 / n) + LEAK / n) * (1 - np.eye(n))
    fundamental = np.linalg.inv(moves.sum(axis=-1, keepdims=True) * np.eye(n) - moves + 1)
    shares = fundamental.sum(axis=-2).clip(1e-300)
    return np.where(
        is_sound[..., 0], shares / shares.sum(axis=-1, keepdims=True), np.nan
    ), fundamental


def settle(structure: Structure, points: np.ndarray) -> None:
    """Sets the initial probabilities of some points, if they follow from the transitions."""
    if structure.outline.is_stationary:
        n, moves = structure.outline.n_all, structure.gate.units(points)[:, :, 0]
        moves[..., :n] = np.log(moves[..., n:])
        shares = distribution(moves[..., n:])[0]
        structure.gates["initial"].units(points)[:, 0, 0] = np.hstack([np.log(shares), shares])


def add_openings(structure: Structure, points: np.ndarray, sums: np.ndarray) -> None:
    """Adds to the counts of the moves, so that they give the gradient through the first rows too.

    Counts in proportion to the present transitions change no gradient. Enough of them are added to
    leave none negative, which shortens the step.
    """
    if structure.outline.is_stationary:
        moves = structure.gate.units(points)[:, :, 0, structure.outline.n_all :]
        shares, fundamental = distribution(moves)
        openings = structure.gates["initial"].sums(sums)[:, 0, 0]
        worth = (fundamental @ (openings / shares)[..., None]).mT
        rates = shares[..., None] * (
            worth - np.where(moves > 0, worth, np.inf).min(-1, keepdims=True)
        )
        structure.gate.sums(sums)[:, :, 0] += moves * rates
