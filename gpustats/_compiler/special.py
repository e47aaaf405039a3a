"""The operations that NumPy and SciPy lack. The twin of kernels/compiler/special.cuh.

With `deviance` and `stirling_rest` the Poisson, binomial and gamma densities are sums of small
terms, where the textbook forms subtract large ones (Loader, 2000).
"""

from typing import Any

import numpy as np
from scipy import special

from gpustats._runtime import pieces
from gpustats._runtime.arrays import ArrayLike

LOG_2PI = float(np.log(2 * np.pi))
_LARGEST_SQUARE = 1e30
_TERMS_AT_ONCE = 2**15
_SHIFT = 10  # From here on, the asymptotic series of digamma is exact in float64.
_DIGAMMA_SERIES = 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12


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


def bessel_slope(x: ArrayLike) -> np.ndarray:
    """The derivative of `log_scaled_bessel`, which is ``I1(x) / I0(x) - 1``."""
    y = 1 / np.maximum(x, 1e4)
    far = -y * (1 / 2 + y * (1 / 8 + y * (1 / 8 + y * 25 / 128)))
    return np.where(np.greater(x, 1e4), far, special.i1e(x) / special.i0e(x) - 1)


def digamma(x: Any) -> Any:
    """In plain arithmetic, so that it can be traced and differentiated any number of times."""
    reflected = np.where(x < 0, 1 - x, x)
    value = np.log(reflected + _SHIFT) + digamma_rest(reflected)
    return value - np.where(x < 0, np.pi / np.tan(np.pi * (x - np.rint(x))), 0)


def digamma_rest(x: Any) -> Any:
    """``digamma(x) - log(x + 10)`` for positive x."""
    y, series = 1 / (x + _SHIFT), 0.0
    for coefficient in _DIGAMMA_SERIES[::-1]:
        series = (series + coefficient) * (y * y)
    return -0.5 * y - series - sum(1 / (x + i) for i in range(_SHIFT))


def stirling_slope(n: Any) -> Any:
    """The derivative of `stirling_rest`, in plain arithmetic."""
    return np.log1p((_SHIFT + 1) / n) + digamma_rest(n + 1)


def beta_binomial_cdf(k: ArrayLike, n: ArrayLike, a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """The sum of the masses from 0 to k, for a whole k from 0 to n."""
    k, n, a, b = np.broadcast_arrays(k, n, a, b)
    log_mass = special.betaln(a, b + n) - special.betaln(a, b)
    total = np.exp(log_mass) + 0 * k
    most = int(k.max(initial=0, where=(k <= n) & np.isfinite(total)))
    for span in pieces.spans(most, _TERMS_AT_ONCE // max(k.size, 1)) if most else ():
        i = np.arange(span.start, span.stop, dtype=float).reshape(-1, *[1] * k.ndim)
        logs = log_mass + np.log((n - i) * (a + i) / ((i + 1) * (b + n - i - 1))).cumsum(axis=0)
        total, log_mass = total + np.exp(logs).sum(axis=0, where=i < k), logs[-1]
    return np.minimum(total, 1)


def midway(low: ArrayLike, high: ArrayLike) -> np.ndarray:
    """The number with as many float64s below it as above it, between `low` and `high`."""
    sign = np.int64(-(2**63))
    bits = [np.array(end, float).view(np.int64) for end in (low, high)]
    first, last = (np.where(own < 0, sign - own, own) for own in bits)
    middle = (first >> 1) + (last >> 1) + (first & last & 1)
    return np.asarray(np.where(middle < 0, sign - middle, middle)).view(float)


def capped(squared_distance: ArrayLike) -> np.ndarray:
    """Keeps a correlation of zero times a power of the distance zero. Its derivative is 1."""
    squares = np.asarray(squared_distance)
    small = squares.max(initial=0) <= _LARGEST_SQUARE
    return squares if small else np.minimum(squares, _LARGEST_SQUARE)


def chain(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """The product of two derivatives: zero if either is, even where the other is not finite."""
    product = np.multiply(a, b)
    if not np.isnan(np.add.reduce(product, None)):
        return product
    return np.where(np.equal(a, 0) | np.equal(b, 0), 0.0, product)


def look_up(table: np.ndarray, index: ArrayLike) -> np.ndarray:
    """Along the table's last axis. An index that is out of range or not whole gives NaN."""
    valid = (index >= 0) & (index < table.shape[-1]) & (index == np.floor(index))
    places = np.where(valid, index, 0).astype(np.intp)[..., None]
    table, places = (
        np.array(a, ndmin=max(table.ndim, places.ndim), copy=None) for a in (table, places)
    )
    return np.where(valid, np.take_along_axis(table, places, -1)[..., 0], np.nan)
