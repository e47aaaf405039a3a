"""The drop-ins for symbols and counts."""

from typing import Any, ClassVar

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.arrays import Array, ArrayLike, to_host
from gpustats.hmm import _starts
from gpustats.hmm.emissions import Categorical, Multinomial, Poisson
from gpustats.hmm.estimator.base import BaseHMM
from gpustats.hmm.fitting import count_symbols


class CategoricalHMM(BaseHMM):
    """hmmlearn's class for symbols, with its parameters, attributes and methods.

    Examples
    --------
    >>> estimator = CategoricalHMM(2, random_state=0).fit([[0]] * 40 + [[1]] * 40)
    >>> estimator.predict([[0], [0], [1]])
    array([0, 0, 1])
    """

    _KIND = Categorical
    _LETTERS: ClassVar = {"e": ("emissionprob_", "probabilities")}
    emissionprob_prior: ArrayLike
    emissionprob_: np.ndarray

    def __init__(
        self,
        n_components: int = 1,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        *,
        emissionprob_prior: ArrayLike = 1.0,
        n_features: int | None = None,
        algorithm: str = "viterbi",
        random_state: Any = None,
        n_iter: int | None = None,
        tol: float | None = None,
        verbose: bool = False,
        params: str = "ste",
        init_params: str = "ste",
        implementation: str = "log",
    ) -> None:
        self._store(locals())

    def _rows(self, X: ArrayLike) -> Array:
        x = super()._rows(X)
        if len(x) > 1:  # One row is one sequence, as hmmlearn reads it.
            checks.require_trailing(x, "X", (1,), "with a symbol in each row")
        return x.reshape(-1)

    def _shape(self, x: Array) -> _starts.Shape:
        if self.n_features is None:
            given = hasattr(self, "emissionprob_") and "e" not in self.init_params
            self.n_features = np.shape(self.emissionprob_)[-1] if given else count_symbols(x, None)
        return _starts.Shape(
            Categorical, self.n_components, checks.as_integer(self.n_features, "n_features", 1)
        )

    def _emission(self) -> Categorical:
        emission = Categorical(np.atleast_2d(self.emissionprob_))
        self.n_features = self.n_features or emission.n_symbols
        checks.require_trailing(
            emission.probabilities, "emissionprob_", (self.n_features,), "to match n_features"
        )
        return emission

    def _emission_prior(self) -> dict[str, ArrayLike]:
        return {"probabilities": np.subtract(self.emissionprob_prior, 1)}


class MultinomialHMM(BaseHMM):
    """hmmlearn's class for counts of outcomes, with its parameters, attributes and methods.

    Examples
    --------
    >>> estimator = MultinomialHMM(2, random_state=0).fit([[1, 9]] * 9 + [[8, 2]] * 9)
    >>> estimator.emissionprob_.round(3)
    array([[0.1, 0.9],
           [0.8, 0.2]])
    """

    _KIND = Multinomial
    _LETTERS: ClassVar = {"e": ("emissionprob_", "probabilities")}
    n_trials: ArrayLike | None
    emissionprob_: np.ndarray

    def __init__(
        self,
        n_components: int = 1,
        n_trials: ArrayLike | None = None,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        algorithm: str = "viterbi",
        random_state: Any = None,
        n_iter: int | None = None,
        tol: float | None = None,
        verbose: bool = False,
        params: str = "ste",
        init_params: str = "ste",
        implementation: str = "log",
    ) -> None:
        self._store(locals())

    def _shape(self, x: Array) -> _starts.Shape:
        sums = to_host(x).sum(axis=1)
        if self.n_trials is None:
            self.n_trials = sums
        elif np.ndim(self.n_trials) == 0 or np.shape(self.n_trials) == sums.shape:
            wrong = (sums != self.n_trials) & ~np.isnan(sums)
            checks.reject(wrong, sums, "X.sum(axis=1)", "each row must add up to n_trials.")
        return super()._shape(x)

    def _emission(self) -> Multinomial:
        emission = Multinomial(np.atleast_2d(self.emissionprob_))
        self.n_features = emission.n_symbols
        return emission

    def _trials(self) -> int:
        distinct = np.unique([] if self.n_trials is None else self.n_trials)
        if len(distinct) != 1:
            raise ValueError("To draw rows, set n_trials to one number.")
        return distinct[0]


class PoissonHMM(BaseHMM):
    """hmmlearn's class for independent counts, with its parameters, attributes and methods.

    Examples
    --------
    >>> PoissonHMM(2, random_state=0).fit([[1]] * 9 + [[40]] * 9).lambdas_.round(3)
    array([[ 1.],
           [40.]])
    """

    _KIND = Poisson
    _LETTERS: ClassVar = {"l": ("lambdas_", "rates")}
    lambdas_prior: ArrayLike
    lambdas_weight: ArrayLike
    lambdas_: np.ndarray

    def __init__(
        self,
        n_components: int = 1,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        lambdas_prior: ArrayLike = 0.0,
        lambdas_weight: ArrayLike = 0.0,
        algorithm: str = "viterbi",
        random_state: Any = None,
        n_iter: int | None = None,
        tol: float | None = None,
        verbose: bool = False,
        params: str = "stl",
        init_params: str = "stl",
        implementation: str = "log",
    ) -> None:
        self._store(locals())

    def _emission(self) -> Poisson:
        emission = Poisson(np.atleast_2d(self.lambdas_))
        self.n_features = emission.n_dims
        return emission

    def _emission_prior(self) -> dict[str, ArrayLike]:
        return {"events": self.lambdas_prior, "exposure": self.lambdas_weight}
