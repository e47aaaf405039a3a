"""Where one more component would gain a mixture most, judged by the rows that it explains worst."""

from collections.abc import Callable

import numpy as np

MOST_WORST = 512  # rows of each member
_N_SHIFTS = 3


def ranks(n_seeds: int, n_worst: int) -> np.ndarray:
    """Which of the worst rows, in order, are seeds. They are closest together among the first."""
    return (np.linspace(0, 1, n_seeds) ** 2 * n_worst / 2).astype(int)


def best(
    x: np.ndarray,
    weights: np.ndarray,
    at_peak: np.ndarray,
    means: np.ndarray,
    distances: Callable[[np.ndarray], np.ndarray],
    rows: np.ndarray,
) -> np.ndarray:
    """(B, 2 + D): the nats that one more Gaussian gains at least, its weight, and its mean.

    EM moves it alone from each of the `means` (B, seeds, D), among the worst rows `x` (B, n, D).
    The rest of the `rows` (B, 1) can lose only the weight that it takes, so they need not be seen.
    `at_peak` (B, n) is the log of its highest density over the mixture's at each row, and
    `distances(means)` (B, seeds, n) are squared and in its own deviations.
    """
    seen, counts = ~np.isnan(x), np.ones(means.shape[:2])
    for _ in range(_N_SHIFTS):
        log_odds = np.log(counts / rows)[..., None] + at_peak[:, None] - distances(means) / 2
        rises = np.logaddexp(0, log_odds)
        gains = np.vecdot(rises, weights[:, None]) - counts
        shares = np.exp(log_odds - rises) * weights[:, None]
        counts, observed = shares.sum(axis=2), shares @ seen
        means = np.where(observed > 0, shares @ np.where(seen, x, 0) / observed, means)
    chosen = np.arange(len(x)), np.fmax(gains, -np.inf).argmax(axis=1)
    return np.c_[gains[chosen], (counts / rows)[chosen], means[chosen]]
