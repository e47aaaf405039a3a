"""What fitting a mixture returns."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpustats._fitting.errors import Estimated
from gpustats._latent.model import LatentModel
from gpustats._runtime import summaries
from gpustats._runtime.arrays import Array, Shape
from gpustats._runtime.batch import pickled_on_host
from gpustats.distributions._gaussian.covariances import parameter_columns


@pickled_on_host
class EMStep(NamedTuple):
    model: Any  # a Model or a GeneralModel
    log_likelihood: Array


@dataclass(frozen=True, eq=False)
class Fit(Estimated):
    """The result of `fit`. It indexes like an array of its batch shape.

    Attributes
    ----------
    model : Model or GeneralModel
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

    model: Any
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
        return summaries.table_of(self, fields, self._parameter_columns())

    def _parameter_columns(self) -> summaries.Table:
        return parameter_columns(self, self.model)


@dataclass(frozen=True, eq=False)
class GeneralFit(Fit):
    """A `Fit` with other components, covariance types or options than the plain Gaussian ones.

    Attributes
    ----------
    collinear : (...) NumPy bool array
        Whether some predictor is constant, or a combination of those before it.
    separated : (...) NumPy bool array
        Whether some coefficients of a log or a logit are on their way to infinity.
    """

    collinear: np.ndarray
    separated: np.ndarray

    def _parameter_columns(self) -> summaries.Table:
        if not isinstance(self.model, LatentModel):
            return super()._parameter_columns()
        return self.model._columns(self)
