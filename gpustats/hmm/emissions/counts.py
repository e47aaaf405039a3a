"""Emissions of counts.

A state's sufficient statistics are, for each channel, the weight of the rows that have it; and then
for each the weighted sum of its counts.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
from scipy import special

from gpustats._fitting import coordinates
from gpustats._runtime import checks, philox
from gpustats._runtime.arrays import Array, ArrayLike, Shape
from gpustats._runtime.batch import Parameters
from gpustats._runtime.probabilities import from_probabilities
from gpustats.hmm.emissions.base import (
    UNVISITED,
    Emission,
    Proportions,
    Update,
    Words,
    of_states,
    screen_rows,
)


@dataclass(frozen=True, eq=False, init=False)
class Poisson(Emission, Parameters):
    """Emissions of D independent counts. Observations are (..., T, D); any entry may be NaN.

    Parameters
    ----------
    rates : (..., S, D) array
        The mean counts. One axis means D = 1.
    """

    _NAMES = ("rates",)
    rates: np.ndarray

    def __init__(self, rates: ArrayLike) -> None:
        rates = checks.finite_parameter(rates, "rates", "D")
        checks.reject(rates < 0, rates, "rates", "a rate cannot be negative.")
        self._settle(rates=(rates[:, None] if rates.ndim == 1 else rates, 2))

    @property
    def batch_shape(self) -> Shape:
        return self.rates.shape[:-2]

    @property
    def n_states(self) -> int:
        return self.rates.shape[-2]

    @property
    def n_dims(self) -> int:
        return self.rates.shape[-1]

    @property
    def n_parameters(self) -> int:
        return self.n_states * self.n_dims

    @property
    def _n_entries(self) -> int:
        return 2 * self.n_dims

    def _row_shape(self, n_states: int) -> Shape:
        return (self.n_dims,)

    def _screen(self, observations: Array) -> None:
        _screen_counts(observations)

    def _maximise(self, sums: np.ndarray, update: Update) -> tuple[Self, bool]:
        if "rates" in update.fixed:
            return self, False
        shape = self.rates.shape[-2:]
        exposure = sums[..., : self.n_dims] + update.prior._for("exposure", shape)
        events = sums[..., self.n_dims :] + update.prior._for("events", shape)
        kept = (exposure < UNVISITED) | (self.rates == 0)
        return self._replace(rates=np.where(kept, self.rates, events / exposure)), False

    def _gradient(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        exposure, events = np.split(sums, 2, axis=-1)
        return {"rates": np.where(self.rates == 0, 0, events / self.rates) - exposure}

    def _step(self, new: Self, sums: np.ndarray, update: Update) -> list[coordinates.Part]:
        return [coordinates.rate_step(self.rates, new.rates, sums[..., : self.n_dims])]

    def _moved(self, steps: coordinates.Reader, update: Update) -> Self:
        return self._replace(rates=coordinates.moved_rates(self.rates, steps))

    def _profiles(self) -> np.ndarray:
        return 2 * np.sqrt(self.rates)

    def _draw(self, states: np.ndarray, words: Words, n_trials: np.ndarray | None) -> np.ndarray:
        """Each count is a quantile, which is sought from that of a skewed normal."""
        checks.reject(self.rates > 1e15, self.rates, "rates", "counts past 1e15 cannot be drawn.")
        shares, rates = philox.uniform(words(self.n_dims)), of_states(self.rates, states)
        z = special.ndtri(shares)
        guesses = np.rint(rates + np.sqrt(rates) * z + (z * z - 1) / 6).clip(0)
        counts = np.where(rates < 1, 0, guesses)
        for step, is_off in ((1, np.less), (-1, np.greater_equal)):
            off = np.ones(counts.shape, bool)
            while off.any():  # Below zero the CDF is NaN, which ends the search.
                off[off] = is_off(special.pdtr(counts[off] + min(step, 0), rates[off]), shares[off])
                counts[off] += step
        return counts.astype(np.int64)

    def _first_means(self) -> np.ndarray:
        return self.rates[..., 0]


@dataclass(frozen=True, eq=False, init=False)
class Multinomial(Proportions):
    """Emissions of how often each of V outcomes came up. Observations are (..., T, V).

    Each row's number of trials is its sum. A row is missing as a whole, or not at all.

    Parameters
    ----------
    probabilities : (..., S, V) array
        Rows sum to one.
    """

    probabilities: np.ndarray
    log_probabilities: np.ndarray = field(init=False, repr=False)

    def __init__(self, probabilities: ArrayLike) -> None:
        self._build(*from_probabilities(probabilities, "probabilities", "S", "V"))

    @property
    def _n_entries(self) -> int:
        return 2 * self.n_symbols

    def _row_shape(self, n_states: int) -> Shape:
        return (self.n_symbols,)

    def _screen(self, observations: Array) -> None:
        _screen_counts(observations)
        screen_rows(observations, np.isfinite, "its number of trials is unknown. Make it all NaN.")

    def _draw(self, states: np.ndarray, words: Words, n_trials: np.ndarray | None) -> np.ndarray:
        from scipy.stats import binom

        assert n_trials is not None
        rest = self.probabilities[..., ::-1].cumsum(axis=-1)[..., ::-1]
        shares = of_states(self.probabilities / np.where(rest > 0, rest, 1), states)
        uniforms = philox.uniform(words(self.n_symbols))
        counts = np.empty(shares.shape, np.int64)
        for outcome in range(self.n_symbols):
            counts[..., outcome] = binom.ppf(uniforms[..., outcome], n_trials, shares[..., outcome])
            n_trials = n_trials - counts[..., outcome]
        return counts

    def _first_means(self) -> np.ndarray:
        return self.probabilities[..., 0]


def _screen_counts(observations: Array) -> None:
    def is_bad(values: np.ndarray) -> np.ndarray:
        if values.dtype.kind != "f":
            return values < 0
        return (values < 0) | (values == np.inf) | (np.floor(values) < values)

    remedy = "a count is a whole number from 0 up, or NaN if it is missing."
    checks.screen(observations, is_bad, "observations", remedy)
