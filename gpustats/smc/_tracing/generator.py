"""The `rng` that a model's functions are given."""

from typing import Any

import numpy as np

import gpustats.distributions as d
from gpustats._compiler.tape import Tape
from gpustats._compiler.values import as_traced_array
from gpustats._runtime.arrays import ArrayLike
from gpustats.distributions._draws import TracedDraws
from gpustats.distributions._noise import Words
from gpustats.distributions.base import Size


class Generator:
    """Draws for one particle, by the names and conventions of `numpy.random.Generator`."""

    def __init__(self, tape: Tape) -> None:
        self._tape, self._words = tape, Words()

    def draw(self, distribution: d.Distribution, size: Size = None) -> Any:
        """A draw from any distribution of `gpustats.distributions`, or one of the user's."""
        draws = TracedDraws(self._tape, self._words, distribution._shape_for(size))
        return draws.draw(distribution)

    def random(self, size: Size = None) -> Any:
        return self.uniform(size=size)

    def uniform(self, low: ArrayLike = 0, high: ArrayLike = 1, size: Size = None) -> Any:
        return self.draw(d.Uniform(low, high), size)

    def standard_normal(self, size: Size = None) -> Any:
        return self.normal(size=size)

    def normal(self, loc: ArrayLike = 0, scale: ArrayLike = 1, size: Size = None) -> Any:
        return self.draw(d.Normal(loc, scale), size)

    def multivariate_normal(self, mean: ArrayLike, cov: ArrayLike, size: Size = None) -> Any:
        return self.draw(d.MultivariateNormal(mean, cov), size)

    def lognormal(self, mean: ArrayLike = 0, sigma: ArrayLike = 1, size: Size = None) -> Any:
        return self.draw(d.LogNormal(mean, sigma), size)

    def standard_t(self, df: ArrayLike, size: Size = None) -> Any:
        return self.draw(d.StudentT(df), size)

    def standard_cauchy(self, size: Size = None) -> Any:
        return self.draw(d.Cauchy(), size)

    def laplace(self, loc: ArrayLike = 0, scale: ArrayLike = 1, size: Size = None) -> Any:
        return self.draw(d.Laplace(loc, scale), size)

    def weibull(self, a: ArrayLike, size: Size = None) -> Any:
        return self.draw(d.Weibull(a), size)

    def exponential(self, scale: ArrayLike = 1, size: Size = None) -> Any:
        return self.draw(d.Exponential(scale), size)

    def gamma(self, shape: ArrayLike, scale: ArrayLike = 1, size: Size = None) -> Any:
        return self.draw(d.Gamma(shape, scale), size)

    def beta(self, a: ArrayLike, b: ArrayLike, size: Size = None) -> Any:
        return self.draw(d.Beta(a, b), size)

    def vonmises(self, mu: ArrayLike, kappa: ArrayLike, size: Size = None) -> Any:
        return (self.draw(d.VonMises(mu, kappa), size) + np.pi) % (2 * np.pi) - np.pi

    def integers(self, low: ArrayLike, high: ArrayLike = None, size: Size = None) -> Any:
        low, high = (0, low) if high is None else (low, high)
        return low + np.floor(self.uniform(0, np.subtract(high, low), size))

    def choice(self, a: ArrayLike, size: Size = None, *, p: ArrayLike = None) -> Any:
        """With replacement."""
        options = range(a) if isinstance(a, int) else a
        if p is not None and len(p) != len(options):
            raise ValueError(f"choice has {len(options)} options, but {len(p)} probabilities.")
        drawn = (
            self.integers(len(options), size=size)
            if p is None
            else self.draw(d.Categorical(p), size)
        )
        return np.choose(drawn, list(options))

    def binomial(self, n: ArrayLike, p: ArrayLike, size: Size = None) -> Any:
        return self.draw(d.Binomial(n, p), size)

    def poisson(self, lam: ArrayLike = 1, size: Size = None) -> Any:
        return self.draw(d.Poisson(lam), size)

    def negative_binomial(self, n: ArrayLike, p: ArrayLike, size: Size = None) -> Any:
        return self.draw(
            d.NegativeBinomial(np.multiply(n, np.divide(np.subtract(1, p), p)), n), size
        )

    def multinomial(self, n: ArrayLike, pvals: ArrayLike) -> Any:
        """As in NumPy, the last outcome takes whatever probability the others leave."""
        counts, left = [], np.float64(1)
        for p in as_traced_array(pvals)[:-1]:
            share = np.where(p == 0, 0, np.divide(p, left))
            counts.append(self.binomial(n, np.where(abs(p - left) < 1e-6 * left, 1, share)))
            n, left = n - counts[-1], left - p
        return as_traced_array([*counts, n])

    def __getattr__(self, name: str) -> Any:
        offered = ", ".join(method for method in dir(self) if not method.startswith("_"))
        raise self._tape.refuse(f"This rng has no {name}. It has {offered}.")
