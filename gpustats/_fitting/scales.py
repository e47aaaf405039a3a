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
    ordered = np.array(sample.mT, float, order="C").reshape(variances.size, sample.shape[1])
    ordered.sort(axis=1)
    lags, local = (_counted(ordered == ordered) // 8).clip(1), np.full(variances.size, np.inf)
    limits = 0.41 * np.sqrt(variances.reshape(-1, 1) / _INFLATION)
    for lag in np.unique(lags):
        own = np.flatnonzero(lags == lag)
        rows = ordered if len(own) == len(lags) else ordered[own]
        spans = rows[:, lag:] - rows[:, :-lag]
        middles = (_counted(is_span := spans > 0) - 1).clip(0) // 2
        # Few columns have a median span that is short enough to matter.
        short = np.flatnonzero(_counted(is_span & (spans < limits[own])) > middles)
        spans = np.sort(np.where(is_span[short], spans[short], np.inf), axis=1)
        local[own[short]] = (spans[np.arange(len(short)), middles[short]] / 0.4) ** 2
    return the_smaller(variances, local.reshape(variances.shape))


def _counted(marks: np.ndarray) -> np.ndarray:
    """In each row. This is several times as fast as `count_nonzero`."""
    return np.einsum("ij->i", marks.view(np.uint8), dtype=np.int16)


def the_smaller(variances: np.ndarray, local: np.ndarray) -> np.ndarray:
    """The `local` variances where they are positive and far below the others."""
    return np.where((local > 0) & (_INFLATION * local < variances), local, variances)


def typical(variances: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted medians (..., D) of some Gaussians' variances (..., K, D)."""
    order = variances.argsort(axis=-2)
    below = np.take_along_axis(weights[..., None], order, -2).cumsum(axis=-2)
    middle = (below >= 0.499 * below[..., -1:, :]).argmax(axis=-2, keepdims=True)
    return np.take_along_axis(variances, np.take_along_axis(order, middle, -2), -2)[..., 0, :]
