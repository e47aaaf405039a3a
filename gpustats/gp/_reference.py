"""The primitives of `gp` in NumPy and SciPy. Matrices are in units of the prior variance."""

import numpy as np
import scipy.linalg

from gpustats._core import pieces
from gpustats._core.arrays import FLOAT64
from gpustats._core.pieces import Piece
from gpustats._gaussian.factors import LOG_2PI, cholesky, diagonal
from gpustats.gp._records import Problem, Solution, jitter_at


def scratch_bytes(n_points: int, n_dims: int, dtype: np.dtype, solver: str) -> int:
    return 48 * (n_points + 1) ** 2


def solve(piece: Piece, problem: Problem, attempts: int, solver: str) -> Solution:
    """The posterior at `x_new`, if there is one, and the marginal likelihood."""
    x, y, prior, x_new, point_noise = problem
    dtype, shape = x.dtype, (piece.count, x.shape[1])
    values = np.broadcast_to(prior.values, (piece.count, prior.values.shape[1]))
    variance, noise, mean, scales = values[:, :1], values[:, 1:2], values[:, 2:3], values[:, 3:]
    seen = np.broadcast_to(~np.isnan(y), shape)

    # A dropped point is independent of all the others, has unit variance and is observed as zero.
    matrices = _correlations(x, x, scales) * seen[:, None] * seen[..., None]
    noise = noise if point_noise is None else noise + point_noise
    points = np.arange(shape[1])
    matrices[:, points, points] += np.where(seen, noise / variance, 1)
    factors, jitter = _factor(matrices, seen, attempts, dtype)
    whitened_y = _solve_lower(factors, np.where(seen, y - mean, 0)[..., None])

    log_likelihood = -0.5 * (
        (whitened_y**2).sum(axis=1) / variance
        + seen.sum(axis=1, keepdims=True) * (LOG_2PI + np.log(variance))
    )[:, 0] - np.log(diagonal(factors)).sum(axis=1)
    summary = np.column_stack([log_likelihood, jitter])
    if x_new is None:
        return Solution(None, None, summary)

    def predict(span: slice) -> tuple[np.ndarray, np.ndarray]:
        cross = _solve_lower(factors, _correlations(x, x_new[:, span], scales) * seen[..., None])
        left = np.maximum(1 - (cross**2).sum(axis=1), 0)
        return (mean + (cross * whitened_y).sum(axis=1)).astype(dtype), (variance * left).astype(
            dtype
        )

    at_once = max(pieces.CPU_PIECE_BYTES // max(32 * piece.count * shape[1], 1), shape[1])
    parts = [predict(span) for span in pieces.spans(x_new.shape[1], at_once)]
    return Solution._make([*pieces.concatenate(parts, axis=1), summary])


def _correlations(a: np.ndarray, b: np.ndarray, scales: np.ndarray) -> np.ndarray:
    distances = np.zeros((len(scales), a.shape[1], b.shape[1]))
    for d in range(a.shape[2]):
        difference = a[:, :, None, d].astype(FLOAT64) - b[:, None, :, d]
        distances += (difference * scales[:, d, None, None]) ** 2
    return np.exp(-0.5 * distances)


def _factor(
    matrices: np.ndarray, seen: np.ndarray, attempts: int, dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """Factors and jitter. A pivot counts as lost if it would be lost in `dtype`."""
    epsilon = float(np.finfo(dtype).eps)
    factors, jitter = cholesky(matrices, epsilon), np.zeros(len(matrices))
    for attempt in range(1, attempts):
        failed = np.isnan(diagonal(factors)).any(axis=1)
        if not failed.any():
            break
        jitter[failed] = amount = jitter_at(attempt, dtype)
        added = amount * seen[failed, None] * np.eye(matrices.shape[1])
        factors[failed] = cholesky(matrices[failed] + added, epsilon)
    return factors, jitter


def _solve_lower(factors: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Forward substitution, looping over the members or over the rows, whichever are fewer."""
    count, n_points, _ = right.shape
    solved = np.empty_like(right)
    if count < n_points:
        for b in range(count):
            solved[b] = scipy.linalg.solve_triangular(
                factors[b], right[b], lower=True, check_finite=False
            )
        return solved
    for i in range(n_points):
        known = factors[:, i, None, :i] @ solved[:, :i]
        solved[:, i] = (right[:, i] - known[:, 0]) / factors[:, i, i, None]
    return solved
