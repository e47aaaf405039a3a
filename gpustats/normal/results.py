"""What the functions of `normal` return."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpustats._runtime import display, summaries
from gpustats._runtime.arrays import Array, Shape
from gpustats._runtime.batch import Batched, on_host, pickled_on_host


@pickled_on_host
class Sample(NamedTuple):
    z: Array
    log_q: Array


@pickled_on_host
class MixtureSample(NamedTuple):
    z: Array
    log_q: Array
    component: Array


@pickled_on_host
class StratifiedSample(NamedTuple):
    z: Array
    log_q: Array
    weights: Array


@dataclass(frozen=True, eq=False)
class Gradients:
    """A loss's gradients, each with the name and shape of an argument of the forward call.

    An argument that was broadcast gets the sum over its copies, and one that was not passed gets
    None. A Cholesky factor's gradient is zero above the diagonal.
    """

    mean: Array | None = None
    log_var: Array | None = None
    cholesky: Array | None = None
    logits: Array | None = None
    z: Array | None = None
    prior_mean: Array | None = None
    prior_log_var: Array | None = None
    prior_cholesky: Array | None = None

    def __repr__(self) -> str:
        return display.record(type(self), vars(self))

    def __getstate__(self) -> dict[str, Array]:
        return on_host(vars(self))


@dataclass(frozen=True, eq=False)
class VariationalFit(Batched):
    """The result of `fit_variational`. It indexes like an array of its batch shape.

    Attributes
    ----------
    mean : (..., [K,] D) float64 array
    log_var : (..., [K,] D) float64 array, or None for full covariances
    cholesky : (..., [K,] D, D) float64 array, or None for diagonal ones
    logits : (..., K) float64 array, or None for a single Gaussian
        The logarithms of the weights. These four are what the samplers take.
    draws : (..., n_draws, D) array
    log_weights : (..., n_draws) float64 array
        The log density less `log_q`, at each of the draws.
    elbo : (...) float64 array
        The mean of `log_weights`, which estimates a lower bound on the log evidence.
    pareto_k : (...) float64 array
        The shape of the weights' upper tail. Below 0.5 the fit is close, and above 0.7 it misses
        mass. It is ``-inf`` if the tail's weights are within a tenth of each other.
    history : (..., the largest n_iter) float64 array
        Each step's estimate of the ELBO. NaN once a member has stopped.
    n_iter : (...) int64 array
    converged : (...) bool array
    stop_reason : (...) NumPy array of str
        "converged", "max_iter", "interrupted" or "failed".
    """

    mean: Array
    log_var: Array | None
    cholesky: Array | None
    logits: Array | None
    draws: Array
    log_weights: Array
    elbo: Array
    pareto_k: Array
    history: np.ndarray
    n_iter: Array
    converged: Array
    stop_reason: np.ndarray

    _shown = "mean", "log_var", "cholesky", "logits", "elbo", "pareto_k", "n_iter", "stop_reason"

    @property
    def batch_shape(self) -> Shape:
        return self.history.shape[:-1]

    @property
    def table(self) -> dict[str, np.ndarray]:
        """Columns for a data frame: each member's scores, status and parameters."""
        names = [
            name
            for name in ("logits", "mean", "log_var", "cholesky")
            if getattr(self, name) is not None
        ]
        return summaries.table_of(self, ("elbo", "pareto_k", *summaries.STATUS, *names), {})
