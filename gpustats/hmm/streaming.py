"""Baum-Welch in its two halves, for sequences that come a few at a time."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._fitting.conjugate import Prior
from gpustats._latent.rows import Inputs
from gpustats._latent.scope import GeneralStatistics
from gpustats._runtime import checks
from gpustats._runtime.arrays import ArrayLike
from gpustats._runtime.device import Device
from gpustats._runtime.statistics import Additive
from gpustats._runtime.tabular import Roles, tabular
from gpustats.hmm import _diagnosis, _general, _update
from gpustats.hmm._chunked import call_for, expected_counts
from gpustats.hmm._data import Sequences, pooled_work_of
from gpustats.hmm._records import Counts
from gpustats.hmm._tables import POOLED
from gpustats.hmm.general import GeneralModel
from gpustats.hmm.model import Model, require_model


@dataclass(frozen=True, eq=False)
class Statistics(Additive):
    """All that some sequences tell Baum-Welch about a model, in NumPy and float64. Those of
    different sequences add up.

    Attributes
    ----------
    model : Model
        The one under which they were taken.
    log_likelihood : (...) array
    initial : (..., S) array
        The expected number of sequences that start in each state.
    transition : (..., S, S) array
        The expected number of each transition; zero if they are `TimeVarying`.
    emission : (..., S, M) array
        Each state's sums, which depend on the kind of emission.
    """

    model: Model
    log_likelihood: np.ndarray
    initial: np.ndarray
    transition: np.ndarray
    emission: np.ndarray = field(repr=False)


@tabular(POOLED._replace(keeps_members=True), pooled_work_of)
def statistics(
    observations: ArrayLike,
    model: Model | GeneralModel,
    *,
    predictors: ArrayLike | None = None,
    transition_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Statistics | GeneralStatistics:
    """The E-step for some whole sequences. Those that share a model are pooled.

    Parameters
    ----------
    observations, model, lengths, by, dtype, device, check
        As in `em_step`.
    predictors, transition_predictors, trials, offset, sample_weight
        As for `fit`.

    Returns
    -------
    Statistics
        Add those of all sequences, and pass the sum to `update`.

    Examples
    --------
    >>> from gpustats.hmm import Poisson
    >>> model = Model([1], [[1]], Poisson([1]))
    >>> total = sum(statistics(sequence, model) for sequence in ([2, 3, 4], [7]))
    >>> update(total).emission.rates
    array([[4.]])
    """
    inputs = Inputs(
        observations, lengths, predictors, transition_predictors, trials, offset, sample_weight
    )
    if _general.is_needed(inputs, model):
        return _general.scope(inputs, model, may_be_lazy=True).statistics(device, check)[0]
    model = require_model(model)
    sequences = Sequences.lazily(Sequences.under, observations, lengths, model)
    with call_for(sequences, device, check) as call:
        counts = expected_counts(call, sequences, model, dtype, device, check)
    transition = counts.transition.sum(axis=-3)
    return Statistics(model, counts.log_likelihood[()], counts.initial, transition, counts.emission)


@tabular(Roles(records=("statistics",)))
def update(
    statistics: Statistics | GeneralStatistics,
    *,
    fixed: str | Iterable[str] = (),
    prior: Prior | None = None,
    variance_floor: float | None = None,
) -> Any:
    """The M-step: the model that `em_step` would give for all the sequences behind `statistics`.

    Parameters
    ----------
    statistics : Statistics
    fixed, prior, variance_floor
        As in `fit`.

    Returns
    -------
    Model

    Examples
    --------
    >>> from gpustats.hmm import Categorical
    >>> found = statistics([0, 1, 1, 1], Model([1], [[1]], Categorical([[0.5, 0.5]])))
    >>> update(found).emission.probabilities
    array([[0.25, 0.75]])
    """
    if isinstance(statistics, GeneralStatistics) and type(statistics.model) is GeneralModel:
        return _general.updated(statistics, fixed, prior, variance_floor)
    checks.require_type(statistics, "statistics", Statistics, "what hmm.statistics returns")
    assert isinstance(statistics, Statistics)
    model, total = statistics.model, np.asarray(statistics.log_likelihood)
    options = _update.checked_update(type(model.emission), fixed, prior, variance_floor)
    transition = statistics.transition[..., None, :, :]
    counts = Counts(total, statistics.initial, transition, statistics.emission)
    updated, marks = _update.maximise(model, counts, options)
    _diagnosis.report_failures(updated.failed & ~model.failed)
    _diagnosis.report_marks(marks)
    return updated
