"""Where searches and chains start, and how wide a posterior is first taken to be."""

import functools

import numpy as np
from scipy import special

from gpustats._runtime.arrays import to_host
from gpustats.distributions._gaussian import factors
from gpustats.infer._backend import Call
from gpustats.infer._problem import Problem
from gpustats.infer._records import Rows
from gpustats.infer._reference.search import expand

_RIDGE = 1e-10  # on a diagonal of 1


@functools.lru_cache(maxsize=16)
def kicks_for(n_starts: int, size: int) -> np.ndarray:
    """Evenly spread normals, by Roberts's sequence, in opposite pairs of each of two kinds.

    An odd start takes them as logarithms of factors. An even one's are twice as large, and count in
    lengths over which a row's log density changes by about a nat.
    """
    root, starts = 2.0, np.arange(n_starts)[:, None] - 1
    for _ in range(50):
        root = (1 + root) ** (1 / (size + 1))
    steps = (3 + 2 * (starts // 4) + starts % 2) * 7 * root ** -np.arange(1.0, size + 1)
    sizes = np.where(starts // 2 % 2, -1, 1) * (1 + starts % 2)
    return sizes * special.ndtri(0.02 + 0.96 * ((0.5 + steps) % 1))


def gaussians(
    call: Call, problem: Problem, rows: Rows, is_dense: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Their means and the roots of their covariances, on the host, in coordinates without bounds.

    They are about the model's values. The widths come from the curvature there, so they have each
    parameter's own units. A logarithm or a logit has one of at most 1.
    """
    density, bounds = problem.density, problem.bounds
    values = to_host(rows.values)[:, density.free]
    values = np.broadcast_to(values, (rows.count, len(density.free)))
    at = call.send(values), None, density.n_directions
    totals = call.backend.sum_rows(density.scoring, rows, *at)
    _, slopes, matrices = expand(density, call.fetch(totals))
    centre = bounds.release(values)
    stretch, matrices = bounds.constrain(centre)[1], np.moveaxis(matrices, -1, 0)
    matrices = np.nan_to_num(matrices * stretch[:, None] * stretch[..., None], posinf=0, neginf=0)
    bends = abs(factors.diagonal(matrices)) + np.isfinite(bounds).any(axis=0)
    bends = np.where(bends > 0, bends, np.nan_to_num(slopes.T**2, posinf=0))
    widths = np.where(bends > 0, bends, 1) ** -0.5
    if not is_dense:
        return centre, widths
    eye = np.eye(len(density.free))
    correlations = np.where(eye, 1 + _RIDGE, matrices * widths[:, None] * widths[..., None])
    # The root of the matrix in reverse order, inverted, is a lower root of its inverse.
    roots = factors.whitener(factors.cholesky(correlations[:, ::-1, ::-1], 0))[:, ::-1, ::-1].mT
    roots = np.where(np.isfinite(roots).all(axis=(1, 2), keepdims=True), roots, eye)
    return centre, widths[..., None] * roots
