"""The drop-ins for real values."""

from typing import Any, ClassVar

import numpy as np

from gpustats._runtime import checks
from gpustats._runtime.arrays import Array, ArrayLike, as_parameter
from gpustats.distributions._gaussian.covariances import COVARIANCE_AXES
from gpustats.hmm import _starts
from gpustats.hmm.emissions import Gaussian, Mixture
from gpustats.hmm.estimator.base import BaseHMM


class _GaussianBase(BaseHMM):
    covariance_type: str
    min_covar: float | None
    means_prior: ArrayLike
    means_weight: ArrayLike
    covars_prior: ArrayLike | None
    covars_weight: ArrayLike
    means_: np.ndarray

    def _shape(self, x: Array) -> _starts.Shape:
        checks.require_choice(self.covariance_type, "covariance_type", *COVARIANCE_AXES)
        return super()._shape(x)._replace(covariance_type=self.covariance_type)

    def _adopt_start(self, make: Any, shape: _starts.Shape, letters: str) -> None:
        start = make(shape)
        covariances = start.emission.covariances
        if "m" not in letters:  # The clusters' covariances would not be those of the user's means.
            whole = make(shape._replace(n_states=1, n_components=1)).emission.covariances
            covariances = np.broadcast_to(whole, covariances.shape)
        unit = 1 if start.emission._layout.diagonal else np.eye(shape.n_columns)
        emission = start.emission._replace(covariances=covariances + self._least_variance() * unit)
        self._adopt(start._replace(emission=emission), letters)

    def _least_variance(self) -> float:
        return 0.0 if self.min_covar is None else checks.as_number(self.min_covar, "min_covar", 0)


class GaussianHMM(_GaussianBase):
    """hmmlearn's class for Gaussian emissions, with its parameters, attributes and methods.

    Examples
    --------
    >>> GaussianHMM(2, random_state=0).fit([[0], [1], [0], [1], [9], [8], [9], [8]]).means_.round(3)
    array([[0.5],
           [8.5]])
    """

    _KIND = Gaussian
    _LETTERS: ClassVar = {"m": ("means_", "means"), "c": ("_covars_", "covariances")}

    def __init__(
        self,
        n_components: int = 1,
        covariance_type: str = "diag",
        min_covar: float | None = None,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        means_prior: ArrayLike = 0,
        means_weight: ArrayLike = 0,
        covars_prior: ArrayLike | None = None,
        covars_weight: ArrayLike = 1,
        algorithm: str = "viterbi",
        random_state: Any = None,
        n_iter: int | None = None,
        tol: float | None = None,
        verbose: bool = False,
        params: str = "stmc",
        init_params: str = "stmc",
        implementation: str = "log",
    ) -> None:
        self._store(locals())

    @property
    def covars_(self) -> np.ndarray:
        """Full matrices, whatever the type. They are assigned so, or in the type's own shape."""
        emission = self._gaussian(self.means_ if hasattr(self, "means_") else self._zero_means())
        matrices = emission._layout.as_matrices(emission.covariances)
        if emission._layout.diagonal:
            return matrices[..., None] * np.eye(emission.n_dims)
        return np.broadcast_to(matrices, (emission.n_states, *matrices.shape[1:])).copy()

    @covars_.setter
    def covars_(self, covariances: ArrayLike) -> None:
        self._covars_ = as_parameter(covariances, "covars_")

    def _zero_means(self) -> np.ndarray:
        """They stand in until `means_` is set. Spherical variances need `n_features` for it."""
        spherical = self.covariance_type == "spherical"
        n_features = self.n_features if spherical else np.atleast_1d(self._covars_).shape[-1]
        return np.zeros((self.n_components, n_features))

    def _emission(self) -> Gaussian:
        return self._gaussian(self.means_)

    def _gaussian(self, means: ArrayLike) -> Gaussian:
        covariances = _in_own_shape(self._covars_, self.covariance_type)
        if self.covariance_type == "spherical" and covariances.ndim > 1:
            # hmmlearn repeats each variance along the row.
            each = covariances.reshape(len(covariances), -1)
            covariances = each[:, 0] if (each == each[:, :1]).all() else covariances
        emission = Gaussian(means, covariances, self.covariance_type)
        self.n_features = emission.n_dims
        return emission

    def _emission_prior(self) -> dict[str, ArrayLike]:
        shape, diagonal = np.shape(self.means_), self.covariance_type in ("diag", "spherical")
        scatter = np.zeros(shape if diagonal else shape[-1:] * 2)
        scatter = scatter if self.covars_prior is None else np.add(self.covars_prior, scatter)
        rows = np.maximum(np.subtract(self.covars_weight, 1 if diagonal else shape[-1]), 0)
        return {
            "means": self.means_prior,
            "means_weight": _for_all_columns(self.means_weight, shape, "means_weight"),
            "scatter": scatter.mean(axis=1) if self.covariance_type == "spherical" else scatter,
            "scatter_weight": rows,
        }


class GMMHMM(_GaussianBase):
    """hmmlearn's class for mixtures of Gaussians, with its parameters, attributes and methods.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> x = rng.normal(rng.choice([1, 9], 200) + np.repeat([0, 90], 100))
    >>> np.sort(GMMHMM(2, n_mix=2, random_state=0).fit(x[:, None]).means_[..., 0]).round()
    array([[ 1.,  9.],
           [91., 99.]])
    """

    _KIND = Mixture
    _LETTERS: ClassVar = {
        "m": ("means_", "means"),
        "c": ("covars_", "covariances"),
        "w": ("weights_", "weights"),
    }
    n_mix: int
    weights_prior: ArrayLike
    weights_: np.ndarray
    covars_: np.ndarray

    def __init__(
        self,
        n_components: int = 1,
        n_mix: int = 1,
        min_covar: float | None = None,
        startprob_prior: ArrayLike = 1.0,
        transmat_prior: ArrayLike = 1.0,
        weights_prior: ArrayLike = 1.0,
        means_prior: ArrayLike = 0.0,
        means_weight: ArrayLike = 0.0,
        covars_prior: ArrayLike | None = None,
        covars_weight: ArrayLike | None = None,
        algorithm: str = "viterbi",
        covariance_type: str = "diag",
        random_state: Any = None,
        n_iter: int | None = None,
        tol: float | None = None,
        verbose: bool = False,
        params: str = "stmcw",
        init_params: str = "stmcw",
        implementation: str = "log",
    ) -> None:
        self._store(locals())

    def _shape(self, x: Array) -> _starts.Shape:
        return super()._shape(x)._replace(n_components=checks.as_integer(self.n_mix, "n_mix", 1))

    def _emission(self) -> Mixture:
        emission = Mixture(self.weights_, self.means_, self.covars_, self.covariance_type)
        checks.require_trailing(emission.weights, "weights_", (self.n_mix,), "to match n_mix")
        self.n_features = emission.n_dims
        return emission

    def _emission_prior(self) -> dict[str, ArrayLike]:
        """The covariances' prior is an inverse Wishart, or an inverse gamma for variances."""
        shape, first, second = np.shape(self.means_), self.covars_prior, self.covars_weight
        n_dims, rows = shape[-1], np.zeros(())
        if self.covariance_type in ("full", "tied"):
            scatter = np.add(0 if first is None else first, np.zeros((n_dims, n_dims)))
            n_means = self.n_mix if self.covariance_type == "tied" else 1
            rows = rows if second is None else np.add(second, n_means + n_dims + 1)
        else:
            n_pooled = n_dims if self.covariance_type == "spherical" else 1
            scatter = np.multiply(0 if second is None else second, 2 / n_pooled)
            if first is not None:
                own = (
                    _for_all_columns(first, shape, "covars_prior")
                    if self.covariance_type == "diag"
                    else first
                )
                rows = 1 + 2 * np.add(own, 1) / n_pooled
        return {
            "weights": np.subtract(self.weights_prior, 1),
            "means": self.means_prior,
            "means_weight": self.means_weight,
            "scatter": scatter,
            "scatter_weight": np.maximum(rows, 0),
        }


def _in_own_shape(covariances: np.ndarray, covariance_type: str) -> np.ndarray:
    """From a matrix for each state, which is how `covars_` reads, if they are that."""
    if covariances.ndim != 3 or covariance_type == "full":
        return covariances
    if covariance_type == "tied":
        own, expected = covariances[0], covariances[:1]
    else:
        own = covariances.diagonal(0, 1, 2)
        expected = own[..., None] * np.eye(own.shape[1])
    remedy = f"the matrices are not those of covariance_type {covariance_type!r}."
    checks.reject(covariances != expected, covariances, "covars_", remedy)
    return own


def _for_all_columns(value: ArrayLike, shape: tuple[int, ...], name: str) -> np.ndarray:
    each = np.broadcast_to(value, shape)
    if (each != each[..., :1]).any():
        raise ValueError(f"{name} differs between features; it must be the same for them all.")
    return each[..., 0]
