"""The samplers that reject. Their twin, kernels/distributions/samplers.cuh, names the methods.

Each takes the Counters of its draws and flat arrays of parameters, and gives NaN where those are
out of range.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from gpustats._compiler.special import deviance, stirling_rest
from gpustats._runtime import philox, pieces

_ATTEMPTS = 256
_INVERSION_BELOW = 24
_MOST_INVERTED = 128  # The masses beyond are far below the smallest uniform.
_FEW = 1024  # So few numbers cost little more than NumPy's overhead for one.
_IN_CACHE = 2**14
_FACTORIALS_UP_TO = 1e5  # Their logarithms are good to 1e-10, and quicker than the exact form.


class Counters(NamedTuple):
    """What each of some draws is for. The arrays are flat, or else the same for all."""

    key: np.uint64
    member: np.ndarray
    item: np.ndarray
    step: np.ndarray
    site: int
    first_words: np.ndarray | None  # (4, n), if those of the first attempt are at hand

    def words(self, chosen: np.ndarray, attempt: np.ndarray | int) -> np.ndarray:
        """(4, n) words for the draws at those places."""
        if self.first_words is not None and isinstance(attempt, int) and attempt == 0:
            return self.first_words.take(chosen, axis=1)
        member, item, step = (part[chosen] if part.ndim else part for part in self[1:4])
        site = attempt << 16 | philox.Site.PARTICLE + self.site
        return philox.planes_at(self.key, member, item if item.ndim else 0 * chosen, step, site)


# (words, *parameters) -> (values, whether each is accepted)
Attempt = Callable[..., tuple[np.ndarray, np.ndarray]]


def gamma(counters: Counters, shape: np.ndarray) -> np.ndarray:
    """For shapes of at least 1."""

    def attempt(words: np.ndarray, d: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        w = philox.normal_of_pair(words[0], words[1], 0) / (3 * np.sqrt(d))
        series = -((w * w) ** 2) * (1 / 4 - w * (1 / 5 - w / 6))
        tail = np.where(abs(w) < 0.03, series, np.log1p(w) - w * (1 - w * (0.5 - w / 3)))
        return d * (1 + w) * (1 + w) ** 2, -philox.exponential(words[2]) < 3 * d * tail

    draws = np.full(shape.shape, np.nan)
    return _fill(draws, counters, (shape >= 1) & (shape < np.inf), attempt, shape - 1 / 3)


def von_mises(counters: Counters, concentration: np.ndarray) -> np.ndarray:
    def attempt(words: np.ndarray, kappa: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        least = 0.5 + 0.25 / (np.hypot(0.5, kappa) + kappa)
        slope = np.tan(np.pi * (philox.uniform(words[0]) - 0.5))
        slope *= np.sqrt(least / (least + 2 * kappa))
        c = least + 2 * kappa * slope**2 / (1 + slope**2)
        return 2 * np.arctan(slope), -philox.exponential(words[1]) < np.log(c) + 1 - c

    valid = (concentration >= 0) & (concentration < np.inf)
    return _fill(np.full(valid.shape, np.nan), counters, valid, attempt, concentration)


def poisson(counters: Counters, mean: np.ndarray) -> np.ndarray:
    def invert(words: np.ndarray, mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        counts = _sum_masses(words, np.exp(-mean), mean, 0 * mean)
        return counts, counts < _MOST_INVERTED

    def reject(words: np.ndarray, mean: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        b = 0.931 + 2.53 * np.sqrt(mean)

        def log_mass(at: np.ndarray, k: np.ndarray) -> np.ndarray:
            log_height = np.log(1.1239 + 1.1328 / (b[at] - 3.4))
            return -deviance(k, mean[at], k - mean[at]) - stirling_rest(k) - log_height

        hat = -0.059 + 0.02483 * b, b, mean + 0.43, 0.9277 - 3.6224 / (b - 2)
        return _under_hat(words, *hat, np.inf, log_mass)

    draws, small = np.full(mean.shape, np.nan), mean < _INVERSION_BELOW
    _fill(draws, counters, small & (mean >= 0), invert, mean, sure=True)
    return _fill(draws, counters, ~small & (mean < np.inf), reject, mean)


def binomial(counters: Counters, trials: np.ndarray, chance: np.ndarray) -> np.ndarray:
    def invert(words: np.ndarray, n: np.ndarray, p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        odds = p / (1 - p)
        counts = _sum_masses(words, np.exp(n * np.log1p(-p)), (n + 1) * odds, odds)
        return counts, counts <= np.minimum(n, _MOST_INVERTED - 1)

    def reject(words: np.ndarray, n: np.ndarray, p: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        deviation = np.sqrt(n * p * (1 - p))
        b = 1.15 + 2.53 * deviation

        def log_mass(at: np.ndarray, k: np.ndarray) -> np.ndarray:
            mode = np.floor((n[at] + 1) * p[at])
            log_height = np.log((2.83 + 5.1 / b[at]) * deviation[at])
            return _log_odds(k, mode, n[at], p[at]) - log_height

        hat = -0.0873 + 0.0248 * b + 0.01 * p, b, n * p + 0.5, 0.92 - 4.2 / b
        return _under_hat(words, *hat, n, log_mass)

    p = np.minimum(chance, 1 - chance)
    valid = (trials >= 0) & (trials <= 2.0**53) & (trials == np.floor(trials)) & (p >= 0)
    draws, small = np.full(p.shape, np.nan), trials * p < _INVERSION_BELOW
    _fill(draws, counters, valid & small, invert, trials, p, sure=True)
    _fill(draws, counters, valid & ~small, reject, trials, p)
    return np.where(chance > 0.5, trials - draws, draws)


def _log_odds(k: np.ndarray, other: np.ndarray, n: np.ndarray, p: np.ndarray) -> np.ndarray:
    """Of k successes against `other`."""
    if n.max(initial=0) <= _FACTORIALS_UP_TO:
        ways = gammaln(other + 1) + gammaln(n - other + 1) - gammaln(k + 1) - gammaln(n - k + 1)
        return ways + (k - other) * np.log(p / (1 - p))
    both, mean = np.stack([k, other]), n * p
    lost = deviance(both, mean, both - mean) + deviance(n - both, n - mean, mean - both)
    lost += stirling_rest(both) + stirling_rest(n - both)
    return lost[1] - lost[0]


def _fill(
    draws: np.ndarray,
    counters: Counters,
    wanted: np.ndarray,
    attempt: Attempt,
    *parameters: np.ndarray,
    sure: bool = False,
) -> np.ndarray:
    """The last few draws make several attempts at once, unless one is all but `sure`."""
    waiting, made = wanted.nonzero()[0], 0
    while len(waiting) and made < _ATTEMPTS:
        width = 1 if sure else min(max(_FEW // len(waiting), 1), 8, _ATTEMPTS - made)
        rejected = []
        for span in pieces.spans(len(waiting), _IN_CACHE):
            own = trying = waiting[span]
            numbers: np.ndarray | int = made
            if width > 1:
                trying, numbers = own.repeat(width), made + np.arange(len(own) * width) % width
            values, accepted = attempt(
                counters.words(trying, numbers), *[p[trying] for p in parameters]
            )
            if width > 1:
                best = accepted.reshape(-1, width).argmax(axis=1) + np.arange(0, len(trying), width)
                values, accepted = values[best], accepted[best]
            draws[own] = values
            rejected.append(own[~accepted])
        waiting, made = np.concatenate(rejected), made + width
    draws[waiting] = np.nan
    return draws


def _sum_masses(words: np.ndarray, mass: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Inverts the distribution whose masses start at `mass` and go on by the factor a / k - b."""
    counts, rest, places = np.zeros(len(mass)), philox.uniform(words[0]), np.arange(len(mass))
    k = 0
    while len(going := (rest > mass).nonzero()[0]) and k < _MOST_INVERTED:
        places, rest, mass, a, b = places[going], rest[going], mass[going], a[going], b[going]
        # Those that finish within a stretch are left with a negative rest, and count no further.
        if len(going) < _FEW // 4:
            stretch = min(48, _MOST_INVERTED - k)
            masses = mass * (a / np.arange(k + 1, k + stretch + 1)[:, None] - b).cumprod(axis=0)
            rests = (rest - mass) - (masses.cumsum(axis=0) - masses)
            counts[places] += (rests > 0).sum(axis=0)
            rest, mass, k = rests[-1], masses[-1], k + stretch
            continue
        passed, factor = np.zeros(len(going), np.uint8), np.empty(len(going))
        for _ in range(8):
            k += 1
            rest -= mass
            passed += (rest > 0).view(np.uint8)
            mass *= np.subtract(np.multiply(a, 1 / k, out=factor), b, out=factor)
        counts[places] += passed
    return counts


def _under_hat(
    words: np.ndarray,
    a: np.ndarray,
    b: np.ndarray,
    centre: np.ndarray,
    sure_below: np.ndarray,
    most: np.ndarray | float,
    log_mass: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    u, v = philox.uniform(words[0]) - 0.5, philox.uniform(words[1])
    edge = 0.5 - abs(u)
    k = np.floor((2 * a / edge + b) * u + centre)
    accepted = (k >= 0) & (k <= most)
    at = (accepted & ((edge < 0.07) | (v > sure_below))).nonzero()[0]
    accepted[at] = np.log(v[at] / (a[at] / edge[at] ** 2 + b[at])) <= log_mass(at, k[at])
    return k, accepted


SAMPLERS: dict[str, Callable[..., np.ndarray]] = {
    "gamma": gamma,
    "von_mises": von_mises,
    "poisson": poisson,
    "binomial": binomial,
}
