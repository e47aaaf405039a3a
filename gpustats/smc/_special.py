"""Pieces of log densities that stay accurate at extreme parameters. The twin of special.cuh.

With `deviance` and `stirling_rest` the Poisson, binomial and gamma densities are sums of small
terms, where the textbook forms subtract large ones (Loader, 2000).
"""

import numpy as np
from scipy import special

from gpustats._core.arrays import ArrayLike
from gpustats._gaussian.factors import LOG_2PI


def deviance(k: ArrayLike, mean: ArrayLike, gap: ArrayLike) -> np.ndarray:
    """``k log(k / mean) - gap``. Callers give ``gap = k - mean``, as they know it more exactly."""
    ratio = np.divide(k, mean)
    logs = np.log(ratio)
    if not np.isfinite(logs).all():
        logs = np.where(np.isfinite(logs), logs, np.log(k) - np.log(mean))
    result = np.where(np.equal(k, 0), mean, k * logs - gap)
    v = np.divide(gap, np.add(k, mean))
    near = abs(v) < 0.01
    if near.any():
        y = v * v
        series = y * (1 / 3 + y * (1 / 5 + y * (1 / 7 + y / 9)))
        result = np.where(near, v * (gap + 2 * k * series), result)
    return result


def stirling_rest(n: ArrayLike) -> np.ndarray:
    """``log n! - (n log n - n)``."""
    n = np.asarray(n, float)
    x = 1 / n
    y = x * x
    series = 1 / 12 - y * (1 / 360 - y * (1 / 1260 - y * (1 / 1680 - y / 1188)))
    result = np.asarray(0.5 * (LOG_2PI + np.log(n)) + x * series)
    small = n < 15
    n = n[small]
    result[small] = special.gammaln(n + 1) - special.xlogy(n, n) + n
    return result


def log_scaled_bessel(x: ArrayLike) -> np.ndarray:
    """``log I0(x) - x``."""
    return np.log(special.i0e(x))
