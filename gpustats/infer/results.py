"""What `fit`, `nuts` and `variational` return."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpustats._compiler.variables import Variables
from gpustats._fitting.errors import Found, Reason, StandardErrors
from gpustats._fitting.stopping import Stop
from gpustats._runtime import summaries
from gpustats._runtime.arrays import Array, Shape, to_host
from gpustats._runtime.batch import Batched
from gpustats.infer._records import Summary, triangle_places
from gpustats.infer.model import Model


class _Result(Batched):
    model: Model
    free: tuple[str, ...]

    @property
    def batch_shape(self) -> Shape:
        return self.model.batch_shape

    @property
    def _variables(self) -> Variables:
        shapes = self.model._outline.parameters.shapes
        return Variables({name: shapes[name] for name in self.free})

    def _table(self, fields: tuple[str, ...], **by_suffix: dict[str, Any]) -> summaries.Table:
        """Each parameter's columns stand together. One that has the name of a field gives way."""
        columns: summaries.Table = {}
        for name in by_suffix[""]:
            for suffix, values in by_suffix.items():
                label = name + suffix + "_estimate" * (name + suffix in fields)
                columns |= summaries.entries(self, label, values[name]) if name in values else {}
        return summaries.table_of(self, fields, columns)


@dataclass(frozen=True, eq=False)
class Fit(_Result):
    """The result of `fit`. It indexes like an array of its batch shape.

    Attributes
    ----------
    model : Model
        With the estimates. Those of a member that failed are NaN.
    log_likelihood : (...) float64 array
    log_posterior : (...) float64 array, or None without a prior
        That, plus the prior's log density.
    n_observations : (...) float64 array
        The rows that have values, counted by their weights.
    n_iter : (...) int64 array
        The steps that the best start tried.
    free : tuple of str
        The parameters that were fitted.
    """

    model: Model
    log_likelihood: Array
    log_posterior: Array | None
    n_observations: Array
    n_iter: Array
    free: tuple[str, ...]
    _stop: Array
    _reasons: Array  # (..., F)
    _covariance: Array  # (..., a lower triangle)

    _shown = "model", "log_likelihood", "n_iter", "stop_reason"

    @property
    def parameters(self) -> dict[str, Any]:
        return self.model.parameters

    @property
    def converged(self) -> Array:
        return self._stop == Stop.CONVERGED

    @property
    def stop_reason(self) -> np.ndarray:
        """As NumPy's text: "converged", "max_iter", "interrupted", "stalled" or "failed"."""
        return Stop.NAMES[to_host(self._stop)]

    @property
    def labels(self) -> tuple[str, ...]:
        """The free parameters' entries, such as "w[2]", in the order of `covariance`."""
        return self._variables.labels

    @property
    def n_parameters(self) -> int:
        return self._reasons.shape[-1]

    @property
    def aic(self) -> np.ndarray:
        return 2 * self.n_parameters - 2 * to_host(self.log_likelihood)

    @property
    def bic(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.aic + self.n_parameters * (np.log(to_host(self.n_observations)) - 2)

    @property
    def covariance(self) -> np.ndarray:
        """(..., F, F) NumPy: the inverse of the observed information, by `labels`. An entry that
        has no standard error has NaN in its row and its column."""
        found = to_host(self._covariance)[..., triangle_places(self.n_parameters)]
        lacks = self._all_reasons() != 0
        return np.where(lacks[..., None] | lacks[..., None, :], np.nan, found)

    def standard_errors(self) -> StandardErrors:
        """From the observed information: a dict by parameter, each shaped like its estimate.

        Under a prior they are from the log posterior's curvature, as in Laplace's approximation.
        """
        every, places = (
            self.model._outline.parameters,
            triangle_places(self.n_parameters).diagonal(),
        )
        held = {name: np.full(shape, name not in self.free) for name, shape in every.shapes.items()}
        is_free = ~np.concatenate([own.ravel() for own in held.values()])
        variances = to_host(self._covariance)[..., places]
        errors, reasons = np.zeros((2, variances[..., 0].size, every.size))
        errors[:, is_free] = np.sqrt(abs(variances)).reshape(-1, len(places))
        reasons[:, is_free] = self._all_reasons().reshape(-1, len(places))
        found = Found(errors, reasons.astype(int), np.ravel(to_host(self.log_likelihood)))
        return StandardErrors.of([found], held, self.batch_shape)

    @property
    def table(self) -> summaries.Table:
        """Columns for a data frame: each member's key, scores and status, and each parameter with
        its standard error."""
        errors = self.standard_errors()
        scores = "log_likelihood", *("log_posterior",) * (self.log_posterior is not None)
        found = {"": self.parameters, "_se": {name: errors[name] for name in self.free}}
        return self._table((*scores, "aic", "bic", *summaries.STATUS), **found)

    def _all_reasons(self) -> np.ndarray:
        stop = np.asarray(to_host(self._stop))[..., None]
        others = np.where(stop == Stop.FAILED, Reason.FAILED, Reason.NO_MAXIMUM)
        return np.where(stop == Stop.CONVERGED, to_host(self._reasons), others)


class _Posterior(_Result):
    draws: dict[str, Array] | None
    _summary: Array  # (..., F, Summary.COUNT)

    @property
    def mean(self) -> dict[str, Array]:
        """(...) by parameter."""
        return self._each(Summary.MEAN)

    @property
    def sd(self) -> dict[str, Array]:
        """(...) by parameter: the posterior's standard deviation."""
        return self._each(Summary.SD)

    @property
    def lower(self) -> dict[str, Array]:
        """(...) by parameter: the 2.5% quantile."""
        return self._each(Summary.LOWER)

    @property
    def upper(self) -> dict[str, Array]:
        """(...) by parameter: the 97.5% quantile."""
        return self._each(Summary.UPPER)

    def _each(self, statistic: int) -> dict[str, Array]:
        return {
            n: own[()] for n, own in self._variables.split(self._summary[..., statistic]).items()
        }

    def _summary_table(self, fields: tuple[str, ...], *more: str) -> summaries.Table:
        others = {f"_{name}": getattr(self, name) for name in ("sd", "lower", "upper", *more)}
        return self._table(fields, **{"": self.mean}, **others)


@dataclass(frozen=True, eq=False)
class Chains(_Posterior):
    """The result of `nuts`. It indexes like an array of its batch shape.

    Attributes
    ----------
    model : Model
        With the posterior means.
    draws : dict of (..., chain, draw) arrays, or None if they were not kept
        By parameter, as ArviZ takes a posterior. The axes of a vector or a matrix come last.
    log_density, diverging : (..., chain, draw) arrays, or None likewise
        The log posterior at each draw, short of the evidence; and whether its trajectory diverged.
    n_divergent, n_deepest : (..., chain) int64 arrays
        The draws whose trajectories diverged, and those that `max_depth` cut short.
    n_steps : (..., chain) int64 array
        The leapfrog steps of all the draws.
    acceptance_rate, step_size : (..., chain) arrays
    free : tuple of str
        The parameters that were drawn.
    """

    model: Model
    draws: dict[str, Array] | None
    log_density: Array | None
    diverging: Array | None
    n_divergent: Array
    n_deepest: Array
    n_steps: Array
    acceptance_rate: Array
    step_size: Array
    free: tuple[str, ...]
    _summary: Array

    _shown = "mean", "sd", "r_hat", "n_divergent"

    @property
    def r_hat(self) -> dict[str, Array]:
        """(...) by parameter: the rank-normalised split R-hat, which is near 1 if chains agree."""
        return self._each(Summary.R_HAT)

    @property
    def ess_bulk(self) -> dict[str, Array]:
        """(...) by parameter: the effective sample size of all chains, for means and medians."""
        return self._each(Summary.ESS_BULK)

    @property
    def ess_tail(self) -> dict[str, Array]:
        """(...) by parameter: the same for the 5% and 95% quantiles, whichever is less."""
        return self._each(Summary.ESS_TAIL)

    @property
    def divergences(self) -> np.ndarray:
        """(...) NumPy: those of all a member's chains."""
        return to_host(self.n_divergent).sum(axis=-1)

    @property
    def table(self) -> summaries.Table:
        """Columns for a data frame: each member's key and divergences, and for each parameter its
        posterior mean, deviation, central 95% interval and diagnostics."""
        return self._summary_table(("divergences",), "r_hat", "ess_bulk", "ess_tail")


@dataclass(frozen=True, eq=False)
class Approximation(_Posterior):
    """The result of `variational`. It indexes like an array of its batch shape.

    Attributes
    ----------
    model : Model
        With the means of the draws.
    draws : dict of (..., draw) arrays
        By parameter. The axes of a vector or a matrix come last.
    log_weights : (..., draw) array
        The log posterior, short of the evidence, less the approximation's log density.
    elbo, pareto_k, history, n_iter, converged, stop_reason
        As in `normal.VariationalFit`.
    free : tuple of str
        The parameters that were fitted.
    """

    model: Model
    draws: dict[str, Array]
    log_weights: Array
    elbo: Array
    pareto_k: Array
    history: np.ndarray
    n_iter: Array
    converged: Array
    stop_reason: np.ndarray
    free: tuple[str, ...]
    _summary: Array

    _shown = "mean", "sd", "elbo", "pareto_k", "stop_reason"

    @property
    def table(self) -> summaries.Table:
        """Columns for a data frame: each member's key, scores and status, and for each parameter
        its posterior mean, deviation and central 95% interval."""
        return self._summary_table(("elbo", "pareto_k", *summaries.STATUS))
