"""The log densities and the sums of the multivariate normal and t.

A t is a normal whose precision is multiplied by a latent gamma variable. Gaps and noise make the
true residual latent too, and its conditional mean and covariance then take its place.
"""

import numpy as np

from gpustats._compiler.special import LOG_2PI
from gpustats._latent._reference.terms import Block, Evaluated, weighted
from gpustats._latent.records import Term
from gpustats._latent.structure import Ellipses
from gpustats.distributions._gaussian import factors

_SHIFT = 16  # From here on the series is exact in float64.
_SERIES = {1: -1 / 8, 3: 1 / 192, 5: -1 / 640, 7: 17 / 14336, 9: -31 / 18432}


def log_peaks(df: np.ndarray, n_dims: int) -> np.ndarray:
    """(3, ..., 1 + D): a standard t's log density at its centre in 0, ..., D dimensions, and two
    derivatives by the log of df."""

    def log1p(top: float, bottom: np.ndarray) -> np.ndarray:
        share = top / (bottom + top)
        stretch = half / bottom  # of the log of `bottom`
        slope = -share * stretch
        return np.stack([np.log1p(top / bottom), slope, slope * (1 - stretch * (2 - share))])

    # log Gamma(half + 1/2) - log Gamma(half) - log(half) / 2
    half = df / 2
    one = sum(log1p(1, half + i) / 2 - log1p(0.5, half + i) for i in range(_SHIFT))
    far, stretch = half + _SHIFT, half / (half + _SHIFT)
    for power, coefficient in _SERIES.items():
        slope = -power * stretch
        one += (
            coefficient
            / far**power
            * np.stack([1 + 0 * far, slope, slope * (1 - (1 + power) * stretch)])
        )
    peaks = [0 * one, one]
    for d in range(n_dims - 1):
        peaks.append(peaks[d] + log1p(d / 2, half))
    found = np.stack(peaks, axis=-1)
    found[0] -= LOG_2PI / 2 * np.arange(n_dims + 1)
    return found


class Rows(Evaluated):
    def __init__(self, block: Block, term: Term) -> None:
        super().__init__(block, term)
        self._own = own = Ellipses.of(term, block.points)
        x = block.columns(0, term.width)
        self._residuals = x[:, None] - own.coefficients[:, :, 0, :, None]
        if term.n_predictors:
            self._residuals -= own.coefficients[:, :, 1:].mT @ self.predictors[:, None]
        roots = factors.cholesky(own.covariances)
        whitened = factors.whitener(roots) @ self._residuals
        self._distances = np.einsum("gkdl,gkdl->gkl", whitened, whitened)
        self._log_roots = np.log(factors.diagonal(roots)).sum(axis=-1)[..., None]
        self._n_seen = (~np.isnan(x)).sum(axis=1)[:, None]
        self._unknown: tuple[np.ndarray, ...] = ()
        if block.table.is_incomplete:
            self._complete(np.isnan(x), block.beside("noise", term))
        if term.is_heavy:
            self._df = np.exp(own.log_df)[..., None]
            peaks = log_peaks(self._df[..., 0], term.width)
            self._peaks = np.take_along_axis(peaks, self._n_seen[None], -1)

    def _complete(self, gaps: np.ndarray, noise: np.ndarray) -> None:
        """A missing entry is made independent of the others, with variance 1 and value 0."""
        n = self.term.width
        g, t = np.nonzero(gaps.any(axis=1) | bool(noise.shape[1]))
        seen = ~gaps[g, None, :, t]
        covariances = self._own.covariances[g]
        totals = self._own.covariances[g]
        if noise.shape[1]:
            own = noise[g, None, :, t]
            totals += own[..., None] * np.eye(n) if own.shape[-1] == n else own.reshape(-1, 1, n, n)
        roots = factors.cholesky(np.where(seen[..., None] & seen[..., None, :], totals, np.eye(n)))
        whiteners = factors.whitener(roots)
        whitened = whiteners @ np.where(seen, self._residuals[g, :, :, t], 0)[..., None]
        gains = whiteners @ np.where(seen[..., None], covariances, 0)
        is_known = seen & (not noise.shape[1])
        means = (gains.mT @ whitened)[..., 0]
        self._residuals[g, :, :, t] = np.where(is_known, self._residuals[g, :, :, t], means)
        self._distances[g, :, t] = (whitened**2).sum(axis=(-2, -1))
        self._log_roots = self._log_roots + np.zeros(self._distances.shape)
        self._log_roots[g, :, t] = np.log(factors.diagonal(roots)).sum(axis=-1)
        spreads = covariances - gains.mT @ gains
        self._unknown = g, t, np.where(is_known[..., None] | is_known[..., None, :], 0, spreads)

    def log_densities(self) -> np.ndarray:
        if not self.term.is_heavy:
            return -self._log_roots - (self._distances + LOG_2PI * self._n_seen) / 2
        self._falls = np.log1p(self._distances / self._df)
        return self._peaks[0] - self._log_roots - (self._df + self._n_seen) / 2 * self._falls

    def sums(self, counts: np.ndarray) -> np.ndarray:
        counts = weights = counts * (self._n_seen > 0)
        rest = np.zeros((*counts.shape[:2], 4))
        rest[..., 0] = counts.sum(axis=-1)
        if self.term.is_heavy:
            df, more = self._df, self._df + self._n_seen
            share = self._distances / (df + self._distances)
            slope = self._peaks[1] + (more * share - df * self._falls) / 2
            bend = (df * self._falls + more * share * (1 - share)) / 2 - df * share - self._peaks[2]
            for i, own in enumerate((bend, slope, slope**2), 1):
                rest[..., i] = weighted(counts, own).sum(axis=-1)
            weights = weighted(counts, more / (df + self._distances))
        design = np.broadcast_to(
            self.design()[:, None], (*counts.shape[:2], *self.design().shape[1:])
        )
        residuals = np.where(counts[:, :, None] == 0, 0, self._residuals)
        vectors = np.concatenate([design, residuals], axis=2)
        products = (vectors * weights[:, :, None]) @ vectors.mT
        if self._unknown:
            g, t, spreads = self._unknown
            n = self.term.width
            np.add.at(products[..., -n:, -n:], g, weighted(counts[g, :, t, None, None], spreads))
        return np.concatenate([products.reshape(*counts.shape[:2], -1), rest], axis=-1)[:, :, None]
