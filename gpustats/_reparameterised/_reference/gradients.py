"""The backward passes of draws and log densities.

With u = L^-1 (z - mean) and v = L^-T u, a Gaussian's log density has the slopes v for the mean, -v
for z, and v u^T - diag(1 / L) for L. In a mixture they are weighted by its share of the density.
"""

import numpy as np

from gpustats._reparameterised._reference.draws import (
    Results,
    draw,
    log_terms,
    log_weights_of,
    present,
)
from gpustats._reparameterised._reference.factors import factor_of
from gpustats._reparameterised._reference.items import (
    from_items,
    from_means,
    rounded,
    to_items,
    to_rows,
)
from gpustats._reparameterised.records import DrawPiece, Noise


def sample_backward(
    piece: DrawPiece,
    noise: Noise,
    path_only: bool,
    grad_z: np.ndarray,
    grad_log_q: np.ndarray,
    mean: np.ndarray | None = None,
    log_var: np.ndarray | None = None,
    cholesky: np.ndarray | None = None,
    logits: np.ndarray | None = None,
    grad_weights: np.ndarray | None = None,
    loss: np.ndarray | None = None,
    totals: np.ndarray | None = None,
) -> Results:
    """`totals` are the sums of `loss` over all of each row's draws, if there is a baseline."""
    factor, log_weights = factor_of(log_var, cholesky), log_weights_of(logits)
    means = np.zeros(1) if mean is None else from_means(mean)
    _, normals, chosen, whitened = draw(piece, noise, means, factor, log_weights)
    shares = _shares(log_terms(whitened, factor, log_weights))
    upstream = from_items(piece, grad_log_q)
    weights = upstream * shares

    # What a draw's own density gives its parameters, directly and through z, mostly cancels.
    u = np.where((weights != 0) & (path_only | ~chosen), whitened, 0)
    v = factor.solve_transposed(weights * u)
    by_z = np.where(chosen, from_items(piece, grad_z) - v.sum(axis=1, keepdims=True), 0)
    by_mean, by_scale = by_z.sum(axis=-1), factor.gradient(by_z, normals, np.zeros(1))
    if not path_only:
        by_mean, by_scale = by_mean + v.sum(axis=-1), by_scale + factor.gradient(v, u, -weights)
    gradients = {"mean": by_mean, factor.name: by_scale}

    probabilities = np.exp(log_weights)
    if grad_weights is not None:
        rewards = from_items(piece, grad_weights) * (probabilities * chosen).sum(1, keepdims=True)
    elif loss is not None:
        rewards = from_items(piece, loss)
    else:
        return to_rows(piece, gradients)
    if totals is not None and noise.n_samples:
        others = noise.n_samples - 1 - noise.antithetic
        rewards = (rewards * noise.n_samples - totals.reshape(-1, 1, 1, 1)) / others
    by_logits = rewards * (chosen - probabilities)
    by_logits = by_logits + (not path_only) * upstream * (shares - probabilities)
    return to_rows(piece, gradients) | _for_logits(piece, by_logits)


def logpdf_backward(
    piece: DrawPiece,
    grad: np.ndarray,
    z: np.ndarray,
    mean: np.ndarray,
    log_var: np.ndarray | None = None,
    cholesky: np.ndarray | None = None,
    logits: np.ndarray | None = None,
) -> Results:
    factor, log_weights = factor_of(log_var, cholesky), log_weights_of(logits)
    points, upstream = from_items(piece, z), from_items(piece, grad)
    whitened, counted = factor.solve(points - from_means(mean)), present(piece, points)
    shares = _shares(log_terms(whitened, factor, log_weights, counted))
    weights = upstream * shares * counted
    u = np.where(weights != 0, whitened, 0)
    v = factor.solve_transposed(weights * u)
    gradients = to_rows(
        piece, {"mean": v.sum(axis=-1), factor.name: factor.gradient(v, u, -weights)}
    )
    gradients["z"] = rounded(to_items(piece, -v.sum(axis=1, keepdims=True)), piece.dtype)
    if logits is not None:
        gradients |= _for_logits(piece, upstream * (shares - np.exp(log_weights)))
    return gradients


def _shares(terms: np.ndarray) -> np.ndarray:
    if terms.shape[1] == 1:
        return np.ones_like(terms)
    scaled = np.exp(terms - terms.max(axis=1, keepdims=True))
    return scaled / scaled.sum(axis=1, keepdims=True)


def _for_logits(piece: DrawPiece, by_logits: np.ndarray) -> Results:
    """They stay in float64 until all their parts, which may nearly cancel, have been summed."""
    totals = np.broadcast_to(by_logits.sum(axis=(2, 3)), (piece.n_rows, piece.sizes.n_components))
    return {"logits": rounded(totals, totals.dtype)}
