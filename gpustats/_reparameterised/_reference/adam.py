"""One step of Adam on the ELBO. adam.cu explains it."""

import numpy as np
from scipy.special import log_softmax

from gpustats._fitting import adam
from gpustats._reparameterised._reference.factors import Diagonal, Factor, Full
from gpustats._reparameterised.records import Ascent, Control, Report


def ascend(
    state: Ascent,
    controls: np.ndarray,
    step: int,
    negligible: float,
    log_p: np.ndarray,
    log_q: np.ndarray,
    by_mean: np.ndarray,
    by_scale: np.ndarray,
) -> np.ndarray:
    """Moves `state`, and returns the report. The log densities are (draws, K, B), and the gradients
    are summed over each component's draws."""
    n_dims, full, weights = state.mean.shape[2], state.scale.ndim == 4, np.exp(state.logits)
    by_component = (log_p.astype(float) - log_q).mean(axis=0).T
    elbo = np.vecdot(weights, by_component)
    factor: Factor = Full(state.scale) if full else Diagonal(state.scale)
    if full:
        slopes = state.scale.mT @ by_mean[..., None], np.tril(state.scale.mT @ by_scale)
    else:
        slopes = factor.multiply(by_mean[..., None]), 2.0 * by_scale
    gradient = np.concatenate(
        [slope.reshape(*weights.shape, -1) / len(log_p) for slope in slopes]
        + [(by_component - elbo[:, None])[..., None]],
        axis=2,
    )
    elbo[~np.isfinite(gradient**2).all(axis=(1, 2))] = np.nan
    report = np.zeros((len(elbo), Report.REPORTED))
    report[:, Report.ELBO] = elbo
    moving = np.flatnonzero((controls[:, Control.RATE] > 0) & np.isfinite(elbo))
    gradient, weights = gradient[moving], weights[moving, :, None]
    rate, age = (controls[moving, column, None, None] for column in (Control.RATE, Control.AGE))

    first, second, total, squares, boost, _ = state.memory[moving].swapaxes(0, 1)
    is_mean = np.arange(gradient.shape[2]) < n_dims
    (first, second, boost), move = adam.advance(
        adam.Moments(first, second, boost), gradient, step, is_mean
    )
    move = rate * move
    total, squares = (age > 0) * total + gradient, (age > 0) * squares + gradient**2
    state.memory[moving] = np.stack([first, second, total, squares, boost, move], axis=1)

    matters = weights * total**2 > (negligible * (age + 1)) ** 2
    report[moving, Report.DRIFT] = np.where(matters, total**2 / squares, 0).max(axis=(1, 2))
    report[moving, Report.SPREAD] = np.sqrt(weights * squares / (age + 1)).max(axis=(1, 2))

    scale, of_scale = state.scale[moving], move[..., n_dims:-1]
    factor = Full(scale) if full else Diagonal(scale)
    state.mean[moving] += factor.multiply(move[..., :n_dims, None])[..., 0]
    if full:
        turn = of_scale.reshape(scale.shape)
        state.scale[moving] = scale @ np.where(np.eye(n_dims), np.exp(turn), turn)
    else:
        state.scale[moving] = scale + 2 * of_scale
    state.logits[moving] = log_softmax(state.logits[moving] + move[..., -1], axis=1)
    return report
