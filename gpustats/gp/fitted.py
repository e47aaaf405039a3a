"""The result of a fit."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpustats._fitting.errors import StandardErrors
from gpustats._runtime import summaries
from gpustats._runtime.arrays import Array, Shape, to_host
from gpustats._runtime.batch import Batched
from gpustats._runtime.labels import NO_LABELS
from gpustats.gp import _errors
from gpustats.gp._priors import is_per_column
from gpustats.gp.model import Covariance
from gpustats.gp.posterior import Posterior


@dataclass(frozen=True, eq=False)
class Fit(Batched):
    """The result of `fit`. It indexes like an array of its batch shape, which is () if all
    members share the hyperparameters, and has one for each key if `shared` gave keys.

    Attributes
    ----------
    covariance : Covariance
    noise, mean : (...) NumPy arrays
        With several outputs, these three are in the first one's units; see `Posterior`. With
        predictors the mean is zero, and the intercept is among the `coefficients`.
    log_marginal_likelihood : (...) float64 array
    n_iter : (...) int64 array
        The steps that the best start took.
    converged : (...) bool array
    stop_reason : (...) NumPy array of str
        "converged", "max_iter", "interrupted", "failed"; "stalled" if rounding or jitter left no
        step that gains although the gradient promised one; or "bounded" if a default bound held
        it back.
    history : (..., 1 + the largest n_iter) NumPy array
        The value at the best start, and after each of its steps. NaN once a member has stopped.
    posterior : Posterior
        Of every member. It is factored when first used.
    free : tuple of str
        The names of what was fitted.
    """

    covariance: Covariance
    noise: np.ndarray
    mean: np.ndarray
    log_marginal_likelihood: Array
    n_iter: Array
    converged: Array
    stop_reason: np.ndarray
    history: np.ndarray
    posterior: Posterior
    free: tuple[str, ...] | None = None  # It is unknown for a fit that was saved without it.

    _shown = "covariance", "noise", "mean", "log_marginal_likelihood", "n_iter", "stop_reason"

    @property
    def batch_shape(self) -> Shape:
        return self.covariance.batch_shape

    def __getitem__(self, index: Any) -> Self:
        if self._labels is None or self._labels.pools is None:
            return super().__getitem__(index)
        chosen = np.isin(self._labels.pools, np.arange(len(self))[index])
        part = self._from_fields(vars(self) | {"posterior": None})
        return dataclasses.replace(
            Batched.__getitem__(part, index), posterior=self.posterior[chosen]
        )._labelled_as(self, index)

    @property
    def coefficients(self) -> np.ndarray:
        """(..., 1 + P) for each member of the posterior: the intercept, then the predictors'."""
        return self.posterior.coefficients

    def standard_errors(self) -> StandardErrors:
        """From the observed information: a dict by hyperparameter, each shaped like its estimate.

        With predictors, "coefficients" takes the place of "mean". Their errors are those of
        generalised least squares, which takes the covariance as known.
        """
        if self.free is None:
            raise ValueError("This fit was saved without the names of what it held. Fit it again.")
        pools = (self._labels or NO_LABELS).pools
        shared = self.batch_shape != self.posterior.batch_shape if pools is None else pools
        verdicts = np.asarray(to_host(self.log_marginal_likelihood)), np.asarray(self.stop_reason)
        return _errors.standard_errors(self.posterior, shared, self.free, *verdicts)

    @property
    def table(self) -> dict[str, np.ndarray]:
        """Columns for a data frame: each member's key, score, status and hyperparameters."""
        columns: summaries.Table = {}
        named = iter(self.covariance.hyperparameters.items())
        for part in self.covariance.parts:
            for name, values in itertools.islice(named, len(part._NAMES)):
                if is_per_column(name) and values.shape[-1] > 1:
                    columns |= summaries.entries(self, name, values, part._column_names())
                else:
                    columns[name] = values.flatten()
        columns["noise"] = np.ravel(self.noise).copy()
        if not self.posterior._settings.n_predictors:
            columns["mean"] = np.ravel(self.mean).copy()
        elif self.batch_shape == self.posterior.batch_shape:
            found, names = self.coefficients, (self._labels or NO_LABELS).predictors
            columns["intercept"] = found[..., 0].flatten()
            columns |= summaries.entries(self, "coefficients", found[..., 1:], names)
        return summaries.table_of(self, ("log_marginal_likelihood", *summaries.STATUS), columns)
