"""What the functions of `kalman` return."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from gpustats._fitting.errors import StandardErrors
from gpustats._runtime import display, summaries, ties
from gpustats._runtime.arrays import Array, Shape, to_host
from gpustats._runtime.batch import Batched, labelled, pickled_on_host
from gpustats._runtime.labels import NO_LABELS, Labels
from gpustats.kalman import _errors
from gpustats.kalman.model import Model
from gpustats.kalman.ready_made import arima

CRITERIA = "aicc", "aic", "bic"
ORDERS = "p", "d", "q", "seasonal_p", "seasonal_d", "seasonal_q", "has_mean"


@pickled_on_host
class ValueAndGradient(NamedTuple):
    value: Array
    gradient: dict[str, Array]


class _BySteps(Batched):
    """A result with a row for each step. The rows of a ragged batch have no batch axes."""

    log_likelihood: Array
    mean: Array
    _has_rows = True

    @property
    def batch_shape(self) -> Shape:
        return np.shape(self.log_likelihood)

    def __getitem__(self, index: Any) -> Any:
        if self.mean is not None and self.mean.ndim != len(self.batch_shape) + 2:
            raise TypeError(
                "The rows of a ragged batch or a table have no batch axes. Pick them from .mean "
                "and .variance as from the data, or use gpustats.unpack."
            )
        return super().__getitem__(index)

    def _members(self, index: Any) -> Any:
        """Some of the members, without their rows."""
        kept = "log_likelihood", "state", "state_names"
        bare = self._from_fields({k: v if k in kept else None for k, v in self._fields().items()})
        return bare[index]._labelled_as(self, index)


@dataclass(frozen=True, eq=False)
class Filtered(_BySteps):
    """The result of `filter`. It indexes like an array of its batch shape.

    Attributes
    ----------
    log_likelihood : (...) array
    mean, variance : (..., T, D) arrays
        Of the state, given the observations so far. A variance is inf while that is diffuse.
    covariance : (..., T, D, D) array, or None
    innovations : (..., T, E) array
        Each channel's error of prediction over its deviation, given the earlier steps and channels.
        They are independent standard normals if the model is right, and NaN if missing or diffuse.
    state : array
        What ``after=`` goes on from.
    state_names : tuple of str, or None
    """

    log_likelihood: Array
    mean: Array
    variance: Array
    covariance: Array | None
    innovations: Array
    state: Array
    state_names: tuple[str, ...] | None

    _shown = "log_likelihood", "mean", "variance", "covariance", "innovations"


@dataclass(frozen=True, eq=False)
class Smoothed(_BySteps):
    """The result of `smooth`. It indexes like an array of its batch shape.

    Attributes
    ----------
    log_likelihood : (...) array
    mean, variance : (..., T, D) arrays
        Of the state, given the whole series. If that leaves some of a diffuse start unknown, a
        variance is inf wherever the filter's is.
    state_names : tuple of str, or None
    """

    log_likelihood: Array
    mean: Array
    variance: Array
    state_names: tuple[str, ...] | None

    _shown = "log_likelihood", "mean", "variance"


@pickled_on_host
class _Moments(NamedTuple):
    mean: Array
    variance: Array


class Forecast(_Moments):
    """The pair (mean, variance) that `forecast` returns, each of shape (..., steps, E)."""

    _labels: Labels | None = None

    @property
    def batch_shape(self) -> Shape:
        return self.mean.shape[:-2]

    @property
    def keys(self) -> np.ndarray | None:
        """Each member's key, if the series were grouped with `by`."""
        return (self._labels or NO_LABELS).keys

    @property
    def table(self) -> dict[str, np.ndarray]:
        """Columns for a data frame: a row for each member and step, the next step being 1."""
        *_, n_steps, n_channels = self.mean.shape
        count = math.prod(self.batch_shape)
        members = summaries.members(cast(Batched, self))
        columns = {"step": np.tile(1 + np.arange(n_steps), count)}
        for name, values in self._asdict().items():
            for e, column in enumerate(to_host(values).reshape(-1, n_channels).T):
                columns[f"{name}[{e}]" if n_channels > 1 else name] = column.copy()
        return summaries.beside({k: own.repeat(n_steps) for k, own in members.items()}, columns)

    def _with_labels(self, labels: Labels) -> "Forecast":
        copy, own = Forecast(*self), labels.fitted_to(self.batch_shape, has_rows=False)
        copy._labels = own if own.known() else None
        return copy


def criteria(log_likelihood: Any, n_parameters: Any, n_observations: Any) -> dict[str, Any]:
    value, count = to_host(log_likelihood), to_host(n_observations)
    with np.errstate(all="ignore"):
        aic, left = 2 * n_parameters - 2 * value, np.maximum(count - n_parameters - 1, 0)
        return {
            "aicc": aic + 2 * n_parameters * (n_parameters + 1) / left,
            "aic": aic,
            "bic": n_parameters * np.log(count) - 2 * value,
        }


@dataclass(frozen=True, eq=False)
class Fit(Batched):
    """The result of `fit`. It indexes like an array of its batch shape, which is () if all series
    share the parameters, and has a member for each key if `shared` gave keys.

    Attributes
    ----------
    model : Model
    log_likelihood : (...) float64 array
    n_observations : (...) NumPy array
        Those that count in the likelihood, and so in `aic`, `aicc` and `bic`.
    n_iter : (...) int64 array
    converged : (...) bool array
    stop_reason : (...) NumPy array of str
        "converged", "max_iter", "interrupted", "stalled" or "failed".
    failure : (...) NumPy array of str
        Why a member failed: "no data", "too short", "constant", "invalid covariance" or "no finite
        likelihood". It is "" for the others.
    history : (..., 1 + the largest n_iter) NumPy array
    free : tuple of str
        The parameters that were fitted.
    """

    model: Model
    log_likelihood: Array
    n_observations: np.ndarray
    n_iter: Array
    converged: Array
    stop_reason: np.ndarray
    failure: np.ndarray
    history: np.ndarray
    free: tuple[str, ...]
    _point: np.ndarray  # These three are those of _errors.Curvature.
    _basis: np.ndarray
    _information: np.ndarray

    _shown = "model", "log_likelihood", "n_iter", "stop_reason"

    @property
    def batch_shape(self) -> Shape:
        return self.model.batch_shape

    @property
    def parameters(self) -> dict[str, Any]:
        return self.model.parameters

    @property
    def n_parameters(self) -> int:
        return self._basis.shape[-1]

    @property
    def aic(self) -> np.ndarray:
        return self._criteria["aic"]

    @property
    def aicc(self) -> np.ndarray:
        """The AIC with Hurvich and Tsai's correction for a short series."""
        return self._criteria["aicc"]

    @property
    def bic(self) -> np.ndarray:
        return self._criteria["bic"]

    @property
    def _criteria(self) -> dict[str, Any]:
        return criteria(self.log_likelihood, self.n_parameters, self.n_observations)

    def standard_errors(self) -> StandardErrors:
        """From the observed information: a dict by parameter, each shaped like its estimate."""
        curvature = _errors.Curvature(self._point, self._basis, self._information)
        value = np.asarray(to_host(self.log_likelihood))
        return _errors.standard_errors(self.model._outline, self.free, curvature, value)

    @property
    def table(self) -> dict[str, np.ndarray]:
        """Columns for a data frame: each member's key, scores, status and parameters."""
        columns: summaries.Table = {}
        for name, values in self.parameters.items():
            names = [(self._labels or NO_LABELS).predictors] * (name == "coefficients")
            columns |= summaries.entries(self, name, values, *names)
        fields = "log_likelihood", "aic", "bic", *summaries.STATUS, "failure"
        return summaries.table_of(self, fields, columns)


@dataclass(frozen=True, eq=False)
class Selection(Batched):
    """The result of `select`. It indexes like an array of its batch shape, and `forecast` takes it
    in place of a model.

    Attributes
    ----------
    criterion : str
    season : int
    orders : (..., C, 7) NumPy array
        Each candidate's p, d and q, its seasonal P, D and Q, and whether it has a mean.
    log_likelihood, aicc, aic, bic : (..., C) NumPy arrays
        NaN for a candidate that failed, or was not tried for that member.
    stop_reason : (..., C) NumPy array of str
    parameters : dict of NumPy arrays
        Those of each member's winner, padded with zeros to the largest orders.
    """

    criterion: str
    season: int
    orders: np.ndarray
    log_likelihood: np.ndarray
    aicc: np.ndarray
    aic: np.ndarray
    bic: np.ndarray
    stop_reason: np.ndarray
    parameters: dict[str, np.ndarray]

    def __repr__(self) -> str:
        best = None if self.batch_shape or self.failed else labelled(self.best, NO_LABELS)
        shown = {"criterion": self.criterion, "candidates": self.bic.shape[-1], "best": best}
        return display.record(type(self), self._heading() | shown)

    @property
    def batch_shape(self) -> Shape:
        return self.bic.shape[:-1]

    @property
    def failed(self) -> np.ndarray:
        return np.isnan(self.parameters["variance"])

    @property
    def ranking(self) -> np.ndarray:
        """(..., C) indices of the candidates, best first."""
        scores = getattr(self, self.criterion)
        return ties.ranking(-scores / 2, np.isnan(scores))

    @property
    def best(self) -> Model:
        """The winner of one series. Those of a batch differ in their orders, so index it first."""
        if self.batch_shape:
            raise ValueError(
                "Each member has its own orders. See .winners, take one member's .best, or pass "
                "this selection to kalman.forecast."
            )
        if self.failed:
            raise ValueError("Every candidate failed for this series.")
        return labelled(next(self._groups())[1][0], self._labels)

    @property
    def table(self) -> dict[str, np.ndarray]:
        """Columns for a data frame: a row for each member and candidate, in rank order."""
        ranking, count = self.ranking, self.bic.shape[-1]
        columns = dict(zip(ORDERS, np.moveaxis(self.orders, -1, 0).astype(int), strict=True))
        columns |= {n: getattr(self, n) for n in (*CRITERIA, "log_likelihood", "stop_reason")}
        table = {"rank": 1 + np.arange(ranking.size) % count}
        table |= {n: np.take_along_axis(own, ranking, -1).ravel() for n, own in columns.items()}
        members = {name: own.repeat(count) for name, own in summaries.members(self).items()}
        return summaries.beside(members, table)

    @property
    def winners(self) -> dict[str, np.ndarray]:
        """The rows of `table` that have rank 1, with their parameters."""
        found = {n: own[:: self.bic.shape[-1]] for n, own in self.table.items() if n != "rank"}
        for name, values in self.parameters.items():
            names = [(self._labels or NO_LABELS).predictors] * (name == "coefficients")
            found |= summaries.entries(self, name, values, *names)
        return found

    def _groups(self) -> Iterator[tuple[np.ndarray, Model]]:
        """The places in the flat batch that share their winning orders, and their models."""
        best = np.take_along_axis(self.orders, self.ranking[..., :1, None], -2).reshape(-1, 7)
        sound, n_axes = ~self.failed.reshape(-1), len(self.batch_shape)
        for orders in np.unique(best[sound], axis=0):
            places = np.flatnonzero((best == orders).all(axis=1) & sound)
            model = candidate(orders, self.season)
            outline = model._outline_with(self.parameters["coefficients"].shape[-1])
            values = {}
            for name, shape in outline.variables.shapes.items():
                own = self.parameters[name]
                own = own.reshape(len(best), *own.shape[n_axes:])[places]
                values[name] = own[:, : shape[0]] if shape else own
            yield places, model._replace(_outline=outline, _values=outline.variables.joined(values))


def candidate(orders: np.ndarray, season: int) -> Model:
    *own, has_mean = orders.tolist()
    return arima(own[:3], [*own[3:], season], mean=bool(has_mean))
