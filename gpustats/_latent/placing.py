"""Probes that the rows place, for a mixture of Gaussians or t's.

Heavy tails take up the rows of a small cluster, so that a probe which is only near them wins none.
"""

import numpy as np

from gpustats._fitting import spots
from gpustats._latent.records import Form, Held
from gpustats._latent.structure import Structure
from gpustats._latent.worst import Worst
from gpustats._runtime import pieces
from gpustats.distributions._gaussian import factors

_N_SEEDS = 128
_MOST_ODDS = 4  # in logs, of any one row for a spot. A lone outlier must not outbid a cluster.
_REACH = 0.8  # deviations, from a class to each of its halves


def can_place(structure: Structure) -> bool:
    outline, term = structure.outline, structure.of_columns[0]
    is_plain = not (outline.is_chain or outline.is_regression or outline.has_offset)
    return is_plain and term.form == Form.ELLIPTICAL and not term.held & Held.LOCATION


def spot(worst: Worst, covariances: np.ndarray, n_rows: np.ndarray, row: np.ndarray) -> np.ndarray:
    """(points, D): the best place for one more class with those covariances."""
    lower = factors.cholesky(covariances)
    rows = worst.values[..., : lower.shape[-1]]
    whiteners, origins = factors.whitener(lower), rows[:, :1]
    whitened, weights = (rows - origins) @ whiteners.mT, worst.weights / row[:, None]
    at_peak = factors.log_normaliser(whiteners)[:, None] - worst.log_densities
    at_peak = np.minimum(at_peak, _MOST_ODDS + np.log(n_rows[:, None]))

    def best(span: slice) -> np.ndarray:
        x = whitened[span]

        def distances(means: np.ndarray) -> np.ndarray:
            return np.vecdot(means, means)[..., None] + np.vecdot(x, x)[:, None] - 2 * means @ x.mT

        seeds = x[:, spots.ranks(_N_SEEDS, spots.MOST_WORST)]
        return spots.best(x, weights[span], at_peak[span], seeds, distances, n_rows[span, None])

    at_once = pieces.CPU_PIECE_BYTES // (8 * _N_SEEDS * spots.MOST_WORST) + 1
    found = np.concatenate([best(span) for span in pieces.spans(len(lower), at_once)])
    return (origins + found[:, None, 2:] @ lower.mT)[:, 0]


def half_step(covariances: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """(points, D): along the axis in which each covariance most exceeds the `usual` one."""
    lower = factors.cholesky(usual)
    whiteners = factors.whitener(lower)
    values, vectors = np.linalg.eigh(np.nan_to_num(whiteners @ covariances @ whiteners.mT))
    return _REACH * np.sqrt(values[:, -1:]) * (lower @ vectors[..., -1:])[..., 0]
