"""The primitives of `normal` in NumPy. Each returns a tuple that starts with the log density."""

import numpy as np
from scipy.special import logsumexp

from gpustats._core import philox
from gpustats._core.arrays import FLOAT64
from gpustats._core.pieces import Piece
from gpustats._gaussian.factors import LOG_2PI

SCRATCH_BYTES_PER_ENTRY = 64


def sample(
    piece: Piece, mean: np.ndarray, log_var: np.ndarray, key: np.uint64
) -> tuple[np.ndarray, ...]:
    noise, _, z = _draw(piece, mean, log_var, key)
    log_q = -0.5 * (noise**2 + log_var + LOG_2PI).sum(axis=-1)
    return _nan_unless_finite(log_q, z), z


def sample_mixture(
    piece: Piece, mean: np.ndarray, log_var: np.ndarray, logits: np.ndarray, key: np.uint64
) -> tuple[np.ndarray, ...]:
    n_components = logits.shape[-1]
    quads = np.arange(-(-n_components // 4))
    words = philox.draw_words(key, piece, quads, 0, philox.Site.COMPONENT)
    waits = philox.exponential(words.reshape(piece.count, 4 * len(quads))[:, :n_components])
    log_weights = _log_weights(logits)
    component = (log_weights - np.log(waits)).argmax(axis=-1)

    chosen = np.arange(piece.count), component
    shape = (piece.count, *mean.shape[1:])
    centre = np.broadcast_to(mean, shape)[chosen]
    noise, offset, z = _draw(piece, centre, np.broadcast_to(log_var, shape)[chosen], key)
    standardised = _standardise((centre[:, None].astype(FLOAT64) - mean) + offset[:, None], log_var)
    standardised[chosen] = noise
    each = -0.5 * (standardised**2 + log_var + LOG_2PI).sum(axis=-1)
    return _nan_unless_finite(logsumexp(log_weights + each, axis=-1), z), z, component


def logpdf(
    piece: Piece, z: np.ndarray, mean: np.ndarray, log_var: np.ndarray
) -> tuple[np.ndarray, ...]:
    return (_observed_log_density(z, mean, log_var).astype(z.dtype),)


def mixture_logpdf(
    piece: Piece, z: np.ndarray, mean: np.ndarray, log_var: np.ndarray, logits: np.ndarray
) -> tuple[np.ndarray, ...]:
    each = _observed_log_density(z[:, None], mean, log_var)
    return (logsumexp(_log_weights(logits) + each, axis=-1).astype(z.dtype),)


def _draw(
    piece: Piece, mean: np.ndarray, log_var: np.ndarray, key: np.uint64
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The noise, the offset from the mean, and z. RowTeam in rows.cuh explains the layout."""
    n_dims = mean.shape[-1]
    quads = np.arange(-(-n_dims // 4))
    noise = philox.normal(philox.draw_words(key, piece, quads, 0, philox.Site.NORMAL))
    if n_dims % 4:
        noise = noise.swapaxes(1, 2)
    noise = noise.reshape(piece.count, 4 * len(quads))[:, :n_dims]
    offset = np.exp(0.5 * log_var.astype(FLOAT64)) * noise
    return noise, offset, (mean + offset).astype(mean.dtype)


def _log_weights(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(FLOAT64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def _standardise(difference: np.ndarray, log_var: np.ndarray) -> np.ndarray:
    factor = np.minimum(np.exp(-0.25 * log_var.astype(FLOAT64)), np.finfo(FLOAT64).max)
    return difference * factor * factor


def _observed_log_density(z: np.ndarray, mean: np.ndarray, log_var: np.ndarray) -> np.ndarray:
    deviance = _standardise(z.astype(FLOAT64) - mean, log_var) ** 2 + log_var + LOG_2PI
    return -0.5 * np.where(np.isnan(z), 0, deviance).sum(axis=-1)


def _nan_unless_finite(log_q: np.ndarray, z: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(z).all(axis=-1), log_q, np.nan).astype(z.dtype)
