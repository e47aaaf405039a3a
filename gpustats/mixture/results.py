"""What fitting a mixture returns."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpustats._runtime import summaries
from gpustats._runtime.arrays import Array, Shape
from gpustats._runtime.batch import Batched, pickled_on_host
from gpustats.distributions._gaussian.covariances import parameter_columns
from gpustats.mixture.model import Model


@pickled_on_host
class EMStep(NamedTuple):
    model: Model
    log_likelihood: Array


@dataclass(frozen=True, eq=False)
class Fit(Batched):
    """The result of `fit`. It indexes like an array of its batch shape.

    Attributes
    ----------
    model : Model
    log_likelihood : (...) float64 array
        The weighted total over the rows, under `model`.
    n_iter : (...) int64 array
    converged : (...) bool array
    stop_reason : (...) NumPy array of str
        "converged", "max_iter", "interrupted" or "failed".
    history : (..., 1 + the largest n_iter) float64 array
        The log-likelihood of the start, and after each iteration. NaN once a member has stopped.
    empty : (..., K) NumPy bool array
        The components with less than a thousandth of a row.
    coincident : (..., K) NumPy bool array
        Those whose mean and covariance are another's, to a hundredth of a deviation.
    collapsed : (..., K) NumPy bool array
        Those whose variance is mostly `reg_covar` in some direction in which the data's is not, or
        in all directions. Their likelihood is an artefact.
    drowned : (..., D) NumPy bool array
        The columns that are not constant, but vary by less than `reg_covar`.
    """

    model: Model
    log_likelihood: Array
    n_iter: Array
    converged: Array
    stop_reason: np.ndarray
    history: np.ndarray
    empty: np.ndarray
    coincident: np.ndarray
    collapsed: np.ndarray
    drowned: np.ndarray

    _shown = "model", "log_likelihood", "n_iter", "stop_reason"

    @property
    def batch_shape(self) -> Shape:
        return self.model.batch_shape

    @property
    def degenerate(self) -> np.ndarray:
        """Which members have an empty, coincident or collapsed component."""
        return (self.empty | self.coincident | self.collapsed).any(axis=-1)

    @property
    def table(self) -> dict[str, np.ndarray]:
        """Columns for a data frame: each member's key, score, status and parameters."""
        fields = "log_likelihood", *summaries.STATUS, "degenerate"
        return summaries.table_of(self, fields, parameter_columns(self, self.model))
