"""Each emission's log densities and sufficient statistics, in NumPy.

Rows are (B, N) symbols or (B, N, D) values, for an emission with a batch of B. Log densities and
weights are (B, S, N). Bad values, which the caller checks for, give any number.
"""

import functools

import numpy as np
from scipy.special import gammaln

from gpustats._runtime import pieces
from gpustats.distributions._gaussian import densities, factors, moments
from gpustats.hmm.emissions import Categorical, Emission, Multinomial, Poisson
from gpustats.hmm.emissions.gaussian import Gaussians


@functools.singledispatch
def log_densities(emission: Emission, rows: np.ndarray) -> np.ndarray:
    """Unless the emission says otherwise, the rows are the log densities."""
    return np.where(np.isnan(rows), 0, rows).astype(float).mT


@functools.singledispatch
def tally(emission: Emission, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(B, S, entries)"""
    return np.zeros((*weights.shape[:2], 0))


def codes(emission: Categorical, symbols: np.ndarray) -> np.ndarray:
    """The symbols, with V for a gap."""
    valid = (symbols >= 0) & (symbols < np.int64(emission.n_symbols))
    return np.where(valid, symbols, np.int64(emission.n_symbols)).astype(np.intp, copy=False)


@log_densities.register
def _(emission: Categorical, rows: np.ndarray) -> np.ndarray:
    logs = np.pad(emission.log_probabilities, [(0, 0), (0, 0), (0, 1)])
    if len(logs) == 1:
        return logs.take(codes(emission, rows[0]), axis=2)
    return np.take_along_axis(logs, codes(emission, rows)[:, None], axis=2)


@tally.register
def _(emission: Categorical, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    count, width = len(rows), emission.n_symbols + 1
    places = (codes(emission, rows) + width * np.arange(count)[:, None]).ravel()
    sums = [np.bincount(places, own.ravel(), count * width) for own in weights.swapaxes(0, 1)]
    return np.reshape(sums, (-1, count, width)).swapaxes(0, 1)[..., :-1]


@log_densities.register(Poisson)
@log_densities.register(Multinomial)
def _(emission: Poisson | Multinomial, rows: np.ndarray) -> np.ndarray:
    seen = ~np.isnan(rows)
    counts = np.where(seen, rows, 0).astype(float)
    shared = -gammaln(counts + 1).sum(axis=2)
    if isinstance(emission, Poisson):
        logs, found = np.log(emission.rates), shared[:, None] - emission.rates @ seen.mT
    else:
        logs, found = (
            emission.log_probabilities,
            (shared + gammaln(counts.sum(axis=2) + 1))[:, None],
        )
    never = np.isneginf(logs)
    found = found + np.where(never, 0, logs) @ counts.mT
    return np.where(never @ counts.mT > 0, -np.inf, found) if never.any() else found


@tally.register(Poisson)
@tally.register(Multinomial)
def _(emission: Poisson | Multinomial, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    seen = ~np.isnan(rows)
    return weights @ np.concatenate([seen, np.where(seen, rows, 0)], axis=2, dtype=float)


class _Slabs:
    """The rows under each state's Gaussians, a few at a time."""

    def __init__(self, emission: Gaussians, rows: np.ndarray) -> None:
        self.parts, self.diagonal = emission._components(), emission._layout.diagonal
        log_weights, means, lower, whiteners = self.parts
        self._n_mixed, self._rows, centre = (
            emission._n_mixed,
            rows.astype(float),
            means.mean(axis=1),
        )
        gaps = np.isnan(self._rows)
        self.missing = gaps.all(axis=2) if gaps.any() else None
        if self.missing is not None:
            self._rows = np.where(self.missing[..., None], centre[:, None], self._rows)
        gapped = self.missing is not None and bool(np.isnan(self._rows).any())
        self.density: densities.Uncorrelated | densities.Correlated
        if self.diagonal:
            self.density = densities.Uncorrelated(means, whiteners, centre, gapped)
        else:
            self.density = densities.Correlated(means, lower, whiteners, centre, gapped)
        inverses = whiteners if self.diagonal else factors.diagonal(whiteners)
        self._peaks = log_weights + (np.log(inverses) - factors.LOG_2PI / 2).sum(axis=2)
        row_bytes = 32 * (means.size if not self.diagonal else log_weights.size + centre.size)
        self.spans = pieces.spans(rows.shape[1], max(pieces.CPU_PIECE_BYTES // 4 // row_bytes, 16))

    def weigh(self, span: slice) -> tuple[np.ndarray, np.ndarray]:
        """The log joint densities (B, S, M, N), and their totals over the components."""
        joint = self._peaks[..., None] - self.density.distances(self._rows[:, span]) / 2
        joint = joint.reshape(len(joint), -1, self._n_mixed, joint.shape[2])
        if self._n_mixed == 1:
            return joint, joint[:, :, 0]
        top = joint.max(axis=2).clip(-np.finfo(float).max)  # np.logaddexp is several times slower.
        return joint, top + np.log(np.exp(joint - top[:, :, None]).sum(axis=2))


@log_densities.register
def _(emission: Gaussians, rows: np.ndarray) -> np.ndarray:
    slabs = _Slabs(emission, rows)
    found = pieces.concatenate([slabs.weigh(span)[1] for span in slabs.spans], axis=2)
    return found if slabs.missing is None else np.where(slabs.missing[:, None], 0, found)


@tally.register
def _(emission: Gaussians, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    slabs, sums = _Slabs(emission, rows), np.zeros(1)
    lower = slabs.parts.factors
    weights = weights if slabs.missing is None else np.where(slabs.missing[:, None], 0, weights)
    for span in slabs.spans:
        (joint, totals), shares = slabs.weigh(span), weights[:, :, None, span]
        if emission._n_mixed > 1:
            shares = np.where(shares > 0, shares * np.exp(joint - totals[:, :, None]), shares)
        shares = shares.reshape(*lower.shape[:2], -1)
        first, second = slabs.density.moments(shares)
        if slabs.diagonal:
            first, second = lower * first, lower**2 * second
        else:
            first, second = (lower @ first[..., None])[..., 0], lower @ second @ lower.mT
        sums = sums + moments.pack(shares.sum(axis=2), first, second)
    return sums.reshape(*weights.shape[:2], -1)
