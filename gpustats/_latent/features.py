"""Views of a sample in which k-means finds clusters of different kinds. Each is (members, N, F)."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.special import logit

from gpustats._latent.newton import Factors
from gpustats._latent.outline import Column
from gpustats._latent.sample import Sample, middle
from gpustats._latent.structure import Structure
from gpustats._runtime import philox
from gpustats.distributions import Beta, VonMises
from gpustats.distributions.positive import _FromZero

_MOST_DUMMIES = 16
_SMOOTHED_STEPS = 9
_ROUNDS = 10  # of Lloyd's


class Features:
    def __init__(self, structure: Structure, sample: Sample, key: np.uint64) -> None:
        self._structure, self._sample, self._key = structure, sample, key

    def kinds(self) -> list[tuple[Callable[[], np.ndarray], int]]:
        """Each view and its rounds of Lloyd's, the most useful first."""
        found = [
            (self._tamed, _ROUNDS),
            (self._whitened, 0),
            (self._noise, 0),
            (self._whitened, _ROUNDS),
            (self._spreads, _ROUNDS),
        ]
        if self._structure.outline.n_predictors:
            found[1:1] = [(self._slopes, _ROUNDS), (self._joint, _ROUNDS)]
        if self._structure.outline.is_chain:
            found[1:1] = [(self._smoothed, _ROUNDS)]
        return found

    def _of_column(self, column: Column, number: int) -> Iterator[np.ndarray]:
        """On a scale on which its classes have similar spreads."""
        sample, kind = self._sample, column.kinds[-1]
        x = sample.x[number]
        trials, offset = (
            None if (own := sample.named.get(name)) is None else own[number % len(own)]
            for name in ("trials", "offset")
        )
        if column.is_categorical:
            yield from (
                1.0 * (x % _MOST_DUMMIES == c) for c in range(min(column.size, _MOST_DUMMIES))
            )
        elif issubclass(kind, VonMises):
            yield from (np.cos(x), np.sin(x))
        elif trials is not None and self._structure.outline.takes_trials(column):
            yield x / trials
        elif kind.is_discrete or issubclass(kind, _FromZero):
            x = x if offset is None else x / np.exp(offset)
            usual = middle(np.sort(np.where(x > 0, x, np.nan)))
            yield np.log(x / usual + (0.1 if kind.is_discrete else 1e-6 * (x == 0)))
        elif issubclass(kind, Beta):
            yield logit(x)
        else:
            yield from sample.x[number : number + column.width] - (0 if offset is None else offset)

    def _standard(self, values: np.ndarray) -> np.ndarray:
        """From (F, members, N) to the same, with zero for what is missing."""
        values = np.where(np.isfinite(values), values, np.nan)
        away = values - self._sample.mean(values)
        return np.nan_to_num(away / np.sqrt(self._sample.mean(away**2)), posinf=0, neginf=0)

    @cached_property
    def _values(self) -> np.ndarray:
        columns = enumerate(self._structure.outline.columns)
        return self._standard(
            np.stack([own for i, column in columns for own in self._of_column(column, i)])
        )

    @cached_property
    def _residuals(self) -> np.ndarray:
        """From a linear regression of all the rows."""
        term, sample = self._structure.terms[0], self._sample
        if not term.n_predictors:
            return self._values
        design, factors = sample.design(term), sample.design_factors(term)
        shares = sample.weights / sample.weights.sum(axis=1, keepdims=True)
        pulls = factors.forward((design * shares[:, None]) @ self._values.transpose(1, 2, 0))
        return self._standard(
            self._values - (factors.backward(factors.divided(pulls)).mT @ design).swapaxes(0, 1)
        )

    @cached_property
    def _robust(self) -> np.ndarray:
        """With far values pulled in, so that no cluster is spent on an outlier."""
        own = np.where(self._sample.weights > 0, self._residuals, np.nan)
        away = own - middle(np.sort(own))
        return self._standard(
            np.arcsinh(away / (3 * middle(np.sort(np.where(away == 0, np.nan, abs(away))))))
        )

    @cached_property
    def _predictors(self) -> np.ndarray:
        return self._standard(self._sample.design(self._structure.terms[0])[:, 1:].swapaxes(0, 1))

    def _tamed(self) -> np.ndarray:
        return _points(self._robust)

    def _whitened(self) -> np.ndarray:
        own, weights = self._residuals.swapaxes(0, 1), self._sample.weights[:, None]
        factors = Factors.of((own * weights) @ own.mT / weights.sum(axis=2, keepdims=True))
        whitened = factors.forward(own) / np.sqrt(factors.pivots.clip(1e-6))[..., None]
        return _points(whitened.swapaxes(0, 1))

    def _spreads(self) -> np.ndarray:
        return _points(np.sqrt((self._robust**2).mean(axis=0, keepdims=True)))

    def _noise(self) -> np.ndarray:
        count, length = self._sample.weights.shape
        words = philox.words_of(
            self._key, np.zeros(1, np.int64), np.arange(length), 0, philox.Site.SHARE
        )
        return np.repeat(philox.uniform(words), count, axis=0)

    def _slopes(self) -> np.ndarray:
        products = self._robust[:4, None] * np.tanh(self._predictors[:_MOST_DUMMIES])
        return _points(products.reshape(-1, *products.shape[2:]))

    def _joint(self) -> np.ndarray:
        return _points(np.concatenate([self._values, self._predictors]))

    def _smoothed(self) -> np.ndarray:
        """States that last are seen best in the level and the spread of several steps."""
        own = np.concatenate([self._robust, self._standard(abs(self._robust))]) * (
            self._sample.weights > 0
        )
        return _points(uniform_filter1d(own, _SMOOTHED_STEPS, mode="constant"))


def _points(features: np.ndarray) -> np.ndarray:
    return np.nan_to_num(np.moveaxis(features, 0, -1))
