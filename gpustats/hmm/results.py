"""What the functions of `hmm` return."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpustats._fitting.errors import Estimated
from gpustats._runtime import summaries
from gpustats._runtime.arrays import Array, Shape
from gpustats._runtime.batch import pickled_on_host
from gpustats._runtime.labels import Labels
from gpustats.distributions._gaussian.covariances import parameter_columns
from gpustats.hmm.emissions import Categorical
from gpustats.hmm.general import GeneralModel


@pickled_on_host
class Marginals(NamedTuple):
    probabilities: Array
    log_likelihood: Array


class Filtered(Marginals):
    """The pair that `filter` returns, with what it needs to go on.

    Attributes
    ----------
    log_predicted : (..., S) float64 array, or None
        The logs of the probabilities of the state after the last observation. They hold states
        whose probabilities round to zero. None if the transitions end with the observations.
        Under `Logistic` transitions they are those of the last state itself, since the next move
        depends on the next predictors.
    """

    log_predicted: Array | None
    _labels: Labels | None = None

    @property
    def batch_shape(self) -> Shape:
        return np.shape(self.log_likelihood)

    def _with_labels(self, labels: Labels) -> "Filtered":
        copy, own = Filtered(*self), labels.fitted_to(self.batch_shape, has_rows=False)
        copy.log_predicted, copy._labels = self.log_predicted, own if own.known() else None
        return copy

    def _members(self, span: Any) -> "Filtered":
        """What it takes to go on with some of the members."""
        part = Filtered(None, self.log_likelihood[span])
        part.log_predicted = None if self.log_predicted is None else self.log_predicted[span]
        return part


@pickled_on_host
class Decoding(NamedTuple):
    path: Array
    log_probability: Array


class Simulation(NamedTuple):
    observations: np.ndarray
    states: np.ndarray


@pickled_on_host
class EMStep(NamedTuple):
    model: Any  # a Model or a GeneralModel
    log_likelihood: Array


@pickled_on_host
class ValueAndGradient(NamedTuple):
    value: Array
    gradient: dict[str, Array]


@dataclass(frozen=True, eq=False)
class Fit(Estimated):
    """The result of `fit`. It indexes like an array of its batch shape.

    Attributes
    ----------
    model : Model or GeneralModel
    log_likelihood : (...) float64 array
        The total over the model's sequences, under `model`. A prior is not part of it.
    n_iter : (...) int64 array
    converged : (...) bool array
    stop_reason : (...) NumPy array of str
        "converged", "max_iter", "interrupted" or "failed".
    history : (..., 1 + the largest n_iter) float64 array
        The log-likelihood of the start, and after each iteration. NaN once a member has stopped.
    unvisited : (..., S) NumPy bool array
        The states that no row visits, or only last rows. They kept their transitions.
    collapsed : (..., S) NumPy bool array
        Those with a variance on the floor. Their likelihood is an artefact.
    """

    model: Any
    log_likelihood: Array
    n_iter: Array
    converged: Array
    stop_reason: np.ndarray
    history: Array
    unvisited: np.ndarray
    collapsed: np.ndarray

    _shown = "model", "log_likelihood", "n_iter", "stop_reason"

    @property
    def batch_shape(self) -> Shape:
        return self.model.batch_shape

    @property
    def degenerate(self) -> np.ndarray:
        """Which members have an unvisited or collapsed state."""
        return (self.unvisited | self.collapsed).any(axis=-1)

    @property
    def table(self) -> dict[str, np.ndarray]:
        """Columns for a data frame: each member's key, score, status and parameters."""
        return summaries.table_of(
            self, ("log_likelihood", *summaries.STATUS), self._parameter_columns()
        )

    def _parameter_columns(self) -> summaries.Table:
        if isinstance(self.model, GeneralModel):
            return self.model._columns(self)
        model, emission = self.model, self.model.emission
        columns = summaries.entries(self, "initial", model.initial)
        if not model._varies:
            columns |= summaries.entries(self, "transition", model.transition)
        names = self.column_names if model.symbols is None else model.symbols.tolist()
        names = None if type(emission) is Categorical and model.symbols is None else names
        if hasattr(emission, "covariance_type"):
            columns |= parameter_columns(self, emission)
        else:
            for name in emission._NAMES:
                columns |= summaries.entries(self, name, getattr(emission, name), names)
        return columns


@dataclass(frozen=True, eq=False)
class GeneralFit(Fit):
    """A `Fit` with distributions, predictors, weights or a stationary start.

    Attributes
    ----------
    collinear : (...) NumPy bool array
        Whether some predictor is constant, or a combination of those before it.
    separated : (...) NumPy bool array
        Whether some coefficients of a log or a logit are on their way to infinity.
    """

    collinear: np.ndarray
    separated: np.ndarray
