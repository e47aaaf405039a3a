"""Whether Markov chains agree, and how many independent draws they are worth.

These are the rank-normalised forms of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), which
ArviZ and Stan report. Each takes (..., chain, draw) values. It gives NaN for a member that has a
NaN, or fewer than four draws.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import fft, special

from gpustats._runtime import checks, pieces
from gpustats._runtime.errors import ConvergenceWarning, warn

_FEWEST_DRAWS = 4
_TAILS = 0.05, 0.95
_MOST_R_HAT, _LEAST_ESS = 1.05, 400

_Statistic = Callable[[np.ndarray], np.ndarray]


def _by_member(statistic: _Statistic) -> _Statistic:
    """Lets a function of (members, chain, draw) take any batch, a few members at a time."""

    @functools.wraps(statistic)
    def of_batch(draws: np.ndarray) -> np.ndarray:
        *batch, n_chains, n_draws = draws.shape
        members = draws.reshape(math.prod(batch), n_chains, n_draws)
        found = np.full(len(members), np.nan)
        usable = np.flatnonzero(~np.isnan(members).any(axis=(1, 2)) & (n_draws >= _FEWEST_DRAWS))
        at_once = pieces.CPU_PIECE_BYTES // (8 * n_chains * n_draws + 1)
        for span in pieces.spans(len(usable), at_once) if len(usable) else ():
            with np.errstate(all="ignore"):
                found[usable[span]] = statistic(members[usable[span]])
        return found.reshape(batch)[()]

    return of_batch


@_by_member
def r_hat(draws: np.ndarray) -> np.ndarray:
    """Near 1 if the chains' halves agree in both location and spread."""
    halves = _split(draws)
    folded = abs(halves - np.median(halves, axis=(1, 2), keepdims=True))
    return np.fmax(*(_scale_reduction(_normal_scores(values)) for values in (halves, folded)))


@_by_member
def ess_bulk(draws: np.ndarray) -> np.ndarray:
    """The effective sample size for means and medians."""
    return _effective_size(_normal_scores(_split(draws)))


@_by_member
def ess_tail(draws: np.ndarray) -> np.ndarray:
    """The lesser of the effective sample sizes for the 5% and 95% quantiles."""
    cuts = np.quantile(draws, _TAILS, axis=(1, 2), keepdims=True)
    return np.minimum(*(_effective_size(_split(draws <= cut).astype(float)) for cut in cuts))


def report_mixing(
    names: Sequence[str],
    r_hat: np.ndarray,
    ess: np.ndarray,
    sound: np.ndarray,
    remedy: Callable[[np.ndarray], str],
) -> None:
    """Warns once about the `sound` members whose chains have not mixed. The diagnostics have a name
    for each place of their last axis, and `remedy` is shown which members are poor."""
    poor = ((r_hat > _MOST_R_HAT) | ~(ess >= _LEAST_ESS)) & np.asarray(sound)[..., None]
    if poor.any():
        listed = dict.fromkeys(name for i, name in enumerate(names) if poor[..., i].any())
        warn(
            f"The chains have not mixed well in {', '.join(listed)}"
            f"{checks.for_members(poor.any(axis=-1))}: R-hat reaches {r_hat[poor].max():.2f} and "
            f"the effective sample size falls to {ess[poor].min():.0f}, where {_MOST_R_HAT} and "
            f"{_LEAST_ESS} are wanted. {remedy(poor.any(axis=-1))}",
            ConvergenceWarning,
        )


def _split(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[2] // 2
    return np.concatenate([draws[..., :half], draws[..., -half:]], axis=1)


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    from scipy.stats import rankdata  # Slow to import, and few programs need it.

    ranks = rankdata(draws.reshape(len(draws), -1), axis=1)
    return special.ndtri((ranks - 3 / 8) / (ranks.shape[1] + 1 / 4)).reshape(draws.shape)


def _variances(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Within a chain, and the estimate of the posterior's that also counts their differences."""
    n_draws, within = draws.shape[2], draws.var(axis=2, ddof=1).mean(axis=1)
    return within, within * (n_draws - 1) / n_draws + draws.mean(axis=2).var(axis=1, ddof=1)


def _scale_reduction(draws: np.ndarray) -> np.ndarray:
    within, total = _variances(draws)
    return np.sqrt(total / within)


def _effective_size(draws: np.ndarray) -> np.ndarray:
    """Autocorrelations are summed in pairs while those stay positive, and never allowed to rise."""
    (count, n_chains, n_draws), (within, total) = draws.shape, _variances(draws)
    size, length = n_chains * n_draws, fft.next_fast_len(2 * n_draws)
    spectra = abs(fft.rfft(draws - draws.mean(axis=2, keepdims=True), length)) ** 2
    covariances = fft.irfft(spectra.mean(axis=1), length) / n_draws
    last = max((n_draws - 3) // 2, 0)
    correlations = 1 - (within[:, None] - covariances[:, : 2 * last + 2]) / total[:, None]
    correlations[:, 0] = 1
    pairs = correlations[:, ::2] + correlations[:, 1::2]
    ends = ((pairs <= 0) | (np.arange(last + 1) == last)).argmax(axis=1)
    summed = np.minimum.accumulate(pairs, axis=1).sum(
        axis=1, where=np.arange(last + 1) < ends[:, None]
    )
    time = 2 * summed - 1 + np.maximum(correlations[np.arange(count), 2 * ends], 0)
    constant = np.ptp(draws, axis=(1, 2)) == 0
    return np.where(constant, size, size / np.maximum(time, 1 / np.log10(size)))
