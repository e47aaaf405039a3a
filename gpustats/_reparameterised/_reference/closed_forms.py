"""Entropy and KL divergence. correlated_divergence.cu has the formulas."""

import numpy as np

from gpustats._reparameterised._reference.draws import Results
from gpustats._reparameterised._reference.factors import Factor, factor_of
from gpustats._reparameterised._reference.items import from_items, from_means, to_rows
from gpustats._reparameterised.records import DrawPiece
from gpustats.distributions._gaussian.factors import LOG_2PI


def entropy(
    piece: DrawPiece, log_var: np.ndarray | None = None, cholesky: np.ndarray | None = None
) -> Results:
    logs = factor_of(log_var, cholesky).log_diagonal
    return to_rows(piece, {"value": (logs + 0.5 * (1 + LOG_2PI)).sum(axis=(1, 2, 3))})


def entropy_backward(
    piece: DrawPiece,
    grad: np.ndarray,
    log_var: np.ndarray | None = None,
    cholesky: np.ndarray | None = None,
) -> Results:
    factor, nothing = factor_of(log_var, cholesky), np.zeros((1, 1, piece.sizes.n_dims, 1))
    return to_rows(piece, {factor.name: factor.gradient(nothing, nothing, from_items(piece, grad))})


def divergence(piece: DrawPiece, **arrays: np.ndarray) -> Results:
    q, p, distance, columns = _pair(piece, arrays)
    squares = distance**2 + (p.solve(q.multiply(columns)) ** 2).sum(axis=-1, keepdims=True)
    terms = 0.5 * (squares - 1) + (p.log_diagonal - q.log_diagonal)
    return to_rows(piece, {"value": np.maximum(terms.sum(axis=(1, 2, 3)), 0)})


def divergence_backward(piece: DrawPiece, grad: np.ndarray, **arrays: np.ndarray) -> Results:
    q, p, distance, columns = _pair(piece, arrays)
    upstream, ratio = from_items(piece, grad), p.solve(q.multiply(columns))
    by_mean, by_columns = (p.solve_transposed(upstream * u) for u in (distance, ratio))
    by_prior = p.gradient(-by_mean, distance, upstream) + p.gradient(
        -by_columns, ratio, np.zeros(1)
    )
    gradients = {
        "mean": by_mean[..., 0],
        q.name: q.gradient(by_columns, columns, -upstream * columns),
        "prior_mean": -by_mean[..., 0],
        f"prior_{p.name}": by_prior,
    }
    return to_rows(piece, {name: values for name, values in gradients.items() if name in arrays})


def _pair(piece: DrawPiece, arrays: Results) -> tuple[Factor, Factor, np.ndarray, np.ndarray]:
    """The two factors, the whitened distance of the means, and the columns of the identity. Between
    diagonal Gaussians, one column of ones does for them all."""
    n_dims, prior_cholesky = piece.sizes.n_dims, arrays.get("prior_cholesky")
    zeros = np.zeros((1, n_dims))
    q = factor_of(arrays.get("log_var"), arrays.get("cholesky"))
    p = factor_of(
        arrays.get("prior_log_var", zeros if prior_cholesky is None else None), prior_cholesky
    )
    distance = p.solve(from_means(arrays["mean"]) - from_means(arrays.get("prior_mean", zeros)))
    return q, p, distance, (np.eye(n_dims) if piece.sizes.full else zeros.T + 1)[None, None]
