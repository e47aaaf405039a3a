"""Each likelihood and its derivatives by the latent value f, for arrays on either back end.

The links are the usual ones: f is the log odds, or the log of the mean. A negative binomial is a
binomial of ``y + size`` trials whose log odds are ``f - log(size)``.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from gpustats import distributions
from gpustats._runtime import checks
from gpustats._runtime.arrays import Array

NAMES = "Bernoulli", "Binomial", "Poisson", "NegativeBinomial"
TRIALS, OFFSET = -2, -1  # the columns of x that hold these
_LARGE_SIZE = 100  # From here on, Stirling's series is more accurate than a difference.


def name_of(likelihood: Any) -> str:
    """Empty for Gaussian noise."""
    if likelihood is None or likelihood is distributions.Normal:
        return ""
    for name in NAMES:
        if likelihood is getattr(distributions, name):
            return name
    raise TypeError(
        f"likelihood is {likelihood!r}; pass one of these classes of gpustats.distributions: "
        f"{', '.join(NAMES)}."
    )


def has_odds(name: str) -> bool:
    return name in NAMES[:2]


def require_possible(name: str, y: np.ndarray, trials: np.ndarray) -> None:
    checks.reject((trials < 0) | (trials % 1 != 0), trials, "trials", "they must be whole numbers.")
    is_seen, rule = ~np.isnan(y), "a count is a whole number, and not negative."
    if name == "Bernoulli":
        rule = "a class is 0 or 1. For successes out of several, use Binomial with trials."
    checks.reject(is_seen & ((y < 0) | (y % 1 != 0)), y, "y", rule)
    if has_odds(name):
        rule = rule if name == "Bernoulli" else "that is more than its trials."
        checks.reject(y > trials, np.broadcast_to(y, np.broadcast(y, trials).shape), "y", rule)


def guess(name: str, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """Where each point alone would put f."""
    return np.log(y + 0.5) - (np.log(trials - y + 0.5) if has_odds(name) else 0)


def constants(name: str, y: np.ndarray, trials: np.ndarray) -> np.ndarray:
    """What `Sites.value` leaves out."""
    if has_odds(name):
        return -np.log1p(trials) - special.betaln(trials - y + 1, y + 1)
    if name == "Poisson":
        return distributions.Poisson(y + 0.5).logpdf(y)
    return -special.gammaln(y + 1)


class Sites(NamedTuple):
    slope: Array
    curvature: Array  # minus the second derivative
    skew: Array  # the derivative of its logarithm
    value: Array
    by_size: tuple[Array, Array, Array] | None = None  # the first, second and fourth, by log(size)


def sites(xp: Any, name: str, f: Array, y: Array, trials: Array, size: Array) -> Sites:
    if name == "Poisson":
        excess, mean = f - xp.log(y + 0.5), xp.exp(f)
        return Sites(y - mean, mean, 1.0, y * excess - (y + 0.5) * xp.expm1(excess))
    odds, trials = (f, trials) if has_odds(name) else (f - xp.log(size), y + size)
    tail, is_likely = xp.exp(-abs(odds)), odds > 0
    p, q = (xp.where(own, 1.0, tail) / (1 + tail) for own in (is_likely, ~is_likely))
    softplus, curvature = xp.where(is_likely, odds, 0.0) + xp.log1p(tail), trials * p * q
    found = Sites(y * q - (trials - y) * p, curvature, q - p, y * f - trials * softplus)
    if has_odds(name):
        return found
    by_size = curvature - size * p, size * p * q - curvature * (q - p), trials * p - size * softplus
    return found._replace(by_size=by_size)


def size_terms(y: np.ndarray, size: np.ndarray) -> np.ndarray:
    """log(gamma(y + size) / gamma(size) / size**y), and its derivative by log(size), in NumPy."""
    total, ratio = y + size, np.log1p(y / size)
    series = [(1 / 12, 1), (-1 / 360, 3), (1 / 1260, 5)]
    far = [
        (total - 0.5) * ratio - y + sum(c * (total**-k - size**-k) for c, k in series),
        size * ratio
        - y * (1 - 0.5 / total)
        - size * sum(c * k * (total ** -(k + 1) - size ** -(k + 1)) for c, k in series),
    ]
    near = [
        special.gammaln(total) - special.gammaln(size) - y * np.log(size),
        size * (special.digamma(total) - special.digamma(size)) - y,
    ]
    return np.where(size > _LARGE_SIZE, far, near)


def expected(name: str, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The probability or the rate, averaged over a Gaussian f.

    A probability is that of a logistic variable's being below f. The trapezoid rule runs over the
    narrower of the two, so that the integrand is smooth.
    """
    if not has_odds(name):
        return np.exp(mean + variance / 2)
    spread, found = np.sqrt(variance), np.zeros(mean.shape)
    is_wide = spread > 1
    for own, nodes in ((is_wide, np.arange(-36, 36.1, 0.5)), (~is_wide, np.arange(-9, 9.1, 0.5))):
        centre, width = mean[own], spread[own]
        if own is is_wide:
            weights = special.expit(nodes) * special.expit(-nodes)
            terms = (special.ndtr((centre + node) / width) for node in nodes)
        else:
            weights = np.exp(-(nodes**2) / 2)
            terms = (special.expit(centre + node * width) for node in nodes)
        found[own] = sum(w * term for w, term in zip(weights / weights.sum(), terms, strict=True))
    return found.clip(max=1)
