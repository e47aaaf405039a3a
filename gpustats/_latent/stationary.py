"""A chain that starts from its stationary distribution. First rows then inform its moves."""

import numpy as np

from gpustats._latent.structure import Structure

LEAK = 1e-13  # into every state, which makes the distribution unique


def distribution(transitions: np.ndarray) -> np.ndarray:
    return _shares(_reduced(transitions))


def _reduced(transitions: np.ndarray) -> np.ndarray:
    """Takes the states out from the last on, and sends their visitors on to those that are left.

    That is the elimination of Grassmann, Taksar and Heyman. It subtracts nothing, so a state that
    is seldom visited keeps its digits. The diagonal gets each state's rate of leaving.
    """
    table = transitions + LEAK / (n := transitions.shape[-1])
    for k in range(n - 1, 0, -1):
        table[..., k, k] = leaving = table[..., k, :k].sum(axis=-1)
        onward = table[..., None, k, :k] / leaving[..., None, None]
        table[..., :k, :k] += table[..., :k, k, None] * onward
    return table


def _shares(table: np.ndarray) -> np.ndarray:
    shares = 1 + 0 * table[..., 0]
    for k in range(1, table.shape[-1]):
        shares[..., k] = np.vecdot(shares[..., :k], table[..., :k, k]) / table[..., k, k]
    return shares / shares.sum(axis=-1, keepdims=True)


def _worth(table: np.ndarray, shares: np.ndarray, openings: np.ndarray) -> np.ndarray:
    """What a move into each state does to the log probability of the first states, whose counts
    are `openings`. Only the differences between states have a meaning."""
    worth, n = openings / shares - openings.sum(axis=-1, keepdims=True), table.shape[-1]
    for k in range(n - 1, 0, -1):
        worth[:, k] /= table[:, k, k]
        worth[:, :k] += table[:, :k, k] * worth[:, k, None]
    worth[:, 0] = 0
    for k in range(1, n):
        worth[:, k] += np.vecdot(table[:, k, :k], worth[:, :k]) / table[:, k, k]
    return worth


def settle(structure: Structure, points: np.ndarray) -> None:
    """Sets the initial probabilities of some points, if they follow from the transitions."""
    if structure.outline.is_stationary:
        n, moves = structure.outline.n_all, structure.gate.units(points)[:, :, 0]
        moves[..., :n] = np.log(moves[..., n:])
        shares = distribution(moves[..., n:])
        structure.gates["initial"].units(points)[:, 0, 0] = np.hstack([np.log(shares), shares])


def add_openings(structure: Structure, points: np.ndarray, sums: np.ndarray) -> None:
    """Adds to the counts of the moves, so that they give the gradient through the first rows too.

    Counts in proportion to the present transitions change no gradient. Enough of them are added to
    leave none negative, which shortens the step.
    """
    if structure.outline.is_stationary:
        moves = structure.gate.units(points)[:, :, 0, structure.outline.n_all :]
        shares = _shares(table := _reduced(moves))
        openings = structure.gates["initial"].sums(sums)[:, 0, 0]
        worth = _worth(table, shares, openings)[:, None]
        rates = shares[..., None] * (
            worth - np.where(moves > 0, worth, np.inf).min(-1, keepdims=True)
        )
        structure.gate.sums(sums)[:, :, 0] += moves * rates
