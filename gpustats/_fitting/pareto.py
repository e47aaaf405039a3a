"""The Pareto k diagnostic of importance weights (Vehtari and others' Pareto smoothing)."""

import math

import numpy as np
from scipy.special import softmax

from gpustats._runtime import pieces

FEWEST_DRAWS = 25  # for a tail of five
# The shape ignores the size: it would condemn a fit that is right to many digits, for the shape of
# its errors. So a tail whose log weights span less than this counts as none.
_FLAT = 0.1
_PRIOR_DRAWS, _PRIOR_SHAPE = 10, 0.5


def pareto_k(log_weights: np.ndarray) -> np.ndarray:
    """The shape of a generalised Pareto distribution fitted to the largest weights of each row."""
    count, n_draws = log_weights.shape
    n_tail = math.ceil(min(n_draws / 5, 3 * math.sqrt(n_draws)))
    shapes = np.empty(count)
    for span in pieces.spans(count, pieces.CPU_PIECE_BYTES // (8 * n_draws + 64 * n_tail)):
        (rows := log_weights[span].copy()).partition(-n_tail - 1, axis=1)
        tail = np.sort(rows[:, -n_tail - 1 :], axis=1)
        tail = tail - tail[:, -1:]
        with np.errstate(all="ignore"):
            fitted = _shape_of(np.exp(tail[:, 1:]) - np.exp(tail[:, :1]))
        shapes[span] = np.where(tail[:, 0] > -_FLAT, -np.inf, fitted)
    return shapes


def _shape_of(excesses: np.ndarray) -> np.ndarray:
    """Zhang and Stephens' estimate from sorted rows, drawn a little towards a prior shape.

    Given theta = -shape / scale, the best shape is the mean of log(1 - theta x). Theta is averaged
    over a grid, with the likelihood as weight.
    """
    n, largest = excesses.shape[1], excesses[:, -1:]
    quartile = excesses[:, int(n / 4 + 0.5) - 1, None]
    # Rounded weights can tie with the cutoff, and very uneven ones underflow.
    smallest = np.where(excesses > 0, excesses, np.inf).min(axis=1, keepdims=True)
    quartile = np.maximum(np.where(quartile > 0, quartile, smallest), 1e-300)
    n_grid = 30 + int(math.sqrt(n))
    thetas = 1 / largest + (1 - np.sqrt(n_grid / (np.arange(n_grid) + 0.5))) / (3 * quartile)
    shapes = sum(np.log1p(thetas * -column[:, None]) for column in excesses.T) / n
    likelihoods = np.nan_to_num(n * (np.log(-thetas / shapes) - shapes - 1), nan=-np.inf)
    theta = np.vecdot(softmax(likelihoods, axis=1), thetas)
    shape = np.log1p(-theta[:, None] * excesses).mean(axis=1)
    return (n * shape + _PRIOR_DRAWS * _PRIOR_SHAPE) / (n + _PRIOR_DRAWS)
