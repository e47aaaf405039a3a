"""The scale of each column, on which floors and starts rest."""

import numpy as np

SAMPLE_ROWS = 64  # are enough to tell a scale to within a small factor
# A variance is not trusted if most rows lie much closer together than it says.
_INFLATION = 1e3


def robust_variances(variances: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """The variances (B, D), less what a far outlier or a wide gap between clusters adds to them.

    The `sample` is (B, rows, D), with NaN for what is missing. An eighth of a normal sample
    typically spans 0.4 deviations, and that span is what is measured.
    """
    ordered = np.sort(sample.mT.astype(float), axis=2)
    size = ordered.shape[2]
    lag = (np.count_nonzero(ordered == ordered, axis=2) // 8).clip(1)[..., None]
    spans = np.take_along_axis(ordered, (np.arange(size) + lag).clip(max=size - 1), 2) - ordered
    spans[~(spans > 0) | (np.arange(size) + lag >= size)] = np.inf
    spans.sort(axis=2)
    middle = (np.count_nonzero(spans < np.inf, axis=2, keepdims=True) - 1).clip(0) // 2
    return the_smaller(variances, (np.take_along_axis(spans, middle, 2)[..., 0] / 0.4) ** 2)


def the_smaller(variances: np.ndarray, local: np.ndarray) -> np.ndarray:
    """The `local` variances where they are positive and far below the others."""
    return np.where((local > 0) & (_INFLATION * local < variances), local, variances)


def typical(variances: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted medians (..., D) of some Gaussians' variances (..., K, D)."""
    order = variances.argsort(axis=-2)
    below = np.take_along_axis(weights[..., None], order, -2).cumsum(axis=-2)
    middle = (below >= 0.499 * below[..., -1:, :]).argmax(axis=-2, keepdims=True)
    return np.take_along_axis(variances, np.take_along_axis(order, middle, -2), -2)[..., 0, :]
