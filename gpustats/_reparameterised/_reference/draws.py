"""Draws and log densities. A single Gaussian is a mixture of one component."""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from gpustats._reparameterised._reference.factors import Factor, factor_of
from gpustats._reparameterised._reference.items import from_items, from_means, to_items
from gpustats._reparameterised.records import DrawPiece, Noise
from gpustats._runtime import philox
from gpustats._runtime.arrays import FLOAT64
from gpustats.distributions._gaussian.factors import LOG_2PI

Results = dict[str, np.ndarray]


class Draw(NamedTuple):
    z: np.ndarray  # (rows, 1, D, draws)
    noise: np.ndarray  # likewise
    chosen: np.ndarray  # (rows, K, 1, draws): true at each draw's component
    whitened: np.ndarray  # (rows, K, D, draws): L^-1 (z - mean), as if z had not been rounded


def sample(
    piece: DrawPiece,
    noise: Noise,
    mean: np.ndarray,
    log_var: np.ndarray | None = None,
    cholesky: np.ndarray | None = None,
    logits: np.ndarray | None = None,
) -> Results:
    factor, log_weights = factor_of(log_var, cholesky), log_weights_of(logits)
    drawn = draw(piece, noise, from_means(mean), factor, log_weights)
    z = to_items(piece, drawn.z).astype(piece.dtype, copy=False)
    log_q = to_items(piece, _total(log_terms(drawn.whitened, factor, log_weights)))[:, 0]
    log_q[~np.isfinite(z).all(axis=1)] = np.nan
    results = {"z": z, "log_q": log_q.astype(piece.dtype)}
    if noise.stratified:
        weights = _of_chosen(np.exp(log_weights), drawn.chosen)
        results["weights"] = to_items(piece, weights)[:, 0].astype(piece.dtype)
    elif logits is not None:
        results["component"] = to_items(piece, drawn.chosen.argmax(axis=1, keepdims=True))[:, 0]
    return results


def logpdf(
    piece: DrawPiece,
    z: np.ndarray,
    mean: np.ndarray,
    log_var: np.ndarray | None = None,
    cholesky: np.ndarray | None = None,
    logits: np.ndarray | None = None,
) -> Results:
    factor, points = factor_of(log_var, cholesky), from_items(piece, z)
    whitened = factor.solve(points - from_means(mean))
    terms = log_terms(whitened, factor, log_weights_of(logits), present(piece, points))
    return {"log_q": to_items(piece, _total(terms))[:, 0].astype(piece.dtype)}


def present(piece: DrawPiece, points: np.ndarray) -> np.ndarray:
    """Only a diagonal covariance lets an entry be missing."""
    return ~np.isnan(points) | piece.sizes.full


def log_weights_of(logits: np.ndarray | None) -> np.ndarray:
    if logits is None:
        return np.zeros((1, 1, 1, 1))
    shifted = (logits.astype(FLOAT64) - logits.max(axis=1, keepdims=True))[..., None, None]
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def log_terms(
    whitened: np.ndarray, factor: Factor, log_weights: np.ndarray, counted: np.ndarray | bool = True
) -> np.ndarray:
    """The log of each component's weight times its density, (rows, K, 1, draws)."""
    deviances = whitened**2 + (2 * factor.log_diagonal + LOG_2PI)
    return log_weights - 0.5 * deviances.sum(axis=2, keepdims=True, where=counted)


def draw(
    piece: DrawPiece, noise: Noise, means: np.ndarray, factor: Factor, log_weights: np.ndarray
) -> Draw:
    """items.cuh explains the counters, and rows.cuh the order of the noise."""
    n_components, n_dims, _ = piece.sizes
    cycle = n_components if noise.stratified else 1
    repeat, stratum = np.divmod(
        np.arange(piece.first_draw, piece.first_draw + piece.n_draws), cycle
    )
    steps = (repeat >> noise.antithetic) * cycle + stratum
    rows = np.arange(piece.first_row, piece.first_row + piece.n_rows)[:, None, None]

    def words(count: int, site: philox.Site) -> np.ndarray:
        return philox.words_at(noise.key, rows, np.arange(-(-count // 4))[:, None], steps, site)

    def in_order(values: np.ndarray, count: int, packed: bool = True) -> np.ndarray:
        values = np.moveaxis(values, -1, 2 if packed else 1)
        return values.reshape(piece.n_rows, 4 * -(-count // 4), piece.n_draws)[:, :count]

    normals = philox.normal(words(n_dims, philox.Site.NORMAL))
    normals = in_order(normals, n_dims, n_dims % 4 == 0)[:, None]
    if noise.antithetic:
        normals = np.where(repeat % 2, -normals, normals)
    offsets = factor.multiply(normals)
    if n_components == 1:
        return Draw(means + offsets, normals, np.ones((1, 1, 1, 1), bool), normals)

    component = stratum
    if not noise.stratified:
        waits = philox.exponential(words(n_components, philox.Site.COMPONENT))
        scores = log_weights - np.log(in_order(waits, n_components))[:, :, None]
        component = scores.argmax(axis=1, keepdims=True)
    chosen = component == np.arange(n_components).reshape(1, -1, 1, 1)
    centre, offset = _of_chosen(means, chosen), _of_chosen(offsets, chosen)
    whitened = np.where(chosen, normals, factor.solve((centre - means) + offset))
    return Draw(centre + offset, normals, chosen, whitened)


def _of_chosen(values: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    return np.take_along_axis(values, chosen.argmax(axis=1, keepdims=True), axis=1)


def _total(terms: np.ndarray) -> np.ndarray:
    return terms if terms.shape[1] == 1 else logsumexp(terms, axis=1, keepdims=True)
