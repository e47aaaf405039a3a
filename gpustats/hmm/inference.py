"""The likelihood of sequences, and the probabilities of their states."""

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._latent.records import Mode
from gpustats._latent.rows import Inputs
from gpustats._latent.rowwise import log_gates
from gpustats._latent.scope import Scope
from gpustats._runtime import checks, memory
from gpustats._runtime.arrays import Array, ArrayLike, as_rows, namespace, to_host, working_dtype
from gpustats._runtime.batch import broadcast_batches, positions
from gpustats._runtime.device import Device
from gpustats._runtime.tabular import tabular
from gpustats.hmm import _general
from gpustats.hmm._backend import BACKENDS, Call
from gpustats.hmm._data import Sequences, work_by_rows, work_of
from gpustats.hmm._opening import passes_for
from gpustats.hmm._precomputed import Lowered
from gpustats.hmm._tables import SEQUENCES
from gpustats.hmm.general import GeneralModel
from gpustats.hmm.model import Model, require_model
from gpustats.hmm.results import Filtered, Marginals

_MARGINALS = SEQUENCES._replace(by_row={"probabilities": -2})


@tabular(SEQUENCES, work_of)
def log_likelihood(
    observations: ArrayLike,
    model: Model | GeneralModel,
    *,
    predictors: ArrayLike | None = None,
    transition_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The log probability of each sequence, by the forward algorithm.

    Parameters
    ----------
    observations : (..., T) or (..., T, D) array
        Symbols or values, as the emission takes them. NaN, or a masked entry, is missing.
    model : Model or GeneralModel
    predictors, transition_predictors, trials, offset
        As for `fit`.
    lengths : (B,) array, optional
        For a ragged batch, `observations` is the B sequences one after another.
    by : (rows,) keys, or several columns of them, optional
        In place of `lengths`, each row's member, in any order. See `gpustats`.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (...) float64 array
        ``-inf`` for a sequence that the model cannot produce.

    Examples
    --------
    >>> from gpustats.hmm import Categorical
    >>> model = Model([0.5, 0.5], np.eye(2), Categorical([[1, 0], [0.5, 0.5]]))
    >>> np.exp(log_likelihood([0, 0, 1], model, lengths=[2, 1]))
    array([0.625, 0.25 ])
    """
    inputs = Inputs(observations, lengths, predictors, transition_predictors, trials, offset)
    if _general.is_needed(inputs, model):
        return _totals(_general.scope(inputs, model, may_be_lazy=True), device, check)
    model = require_model(model)
    sequences = Sequences.under(observations, lengths, model)
    with Call(BACKENDS, device, check, sequences.observations) as call:
        passes = passes_for(call, sequences, model, dtype)
        totals = call.give(passes.forward(keep=False, end=False)[0], sequences.batch_shape)
        passes.refuse_bad_values()
        return totals


def _totals(scope: Scope, device: Device, check: bool) -> Array:
    totals, call = scope.totals(device, check)
    return call.hand_over(totals.reshape(scope.batch_shape))


@tabular(_MARGINALS, work_by_rows)
def filter(
    observations: ArrayLike,
    model: Model | GeneralModel,
    *,
    after: Filtered | None = None,
    predictors: ArrayLike | None = None,
    transition_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Filtered:
    """The probability of each state at each step, given the observations up to that step.

    Parameters
    ----------
    observations : (..., T) or (..., T, D) array
        Symbols or values, as the emission takes them. NaN, or a masked entry, is missing.
    model : Model or GeneralModel
    after : Filtered, optional
        An earlier result, whose sequences these continue. It takes the place of `model.initial`,
        and the log-likelihood is that of the new observations given the earlier ones.
    predictors, transition_predictors, trials, offset
        As for `fit`.
    lengths : (B,) array, optional
        For a ragged batch, `observations` is the B sequences one after another.
    by : (rows,) keys, or several columns of them, optional
        In place of `lengths`, each row's member, in any order. See `gpustats`.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    probabilities : (..., T, S) array
        NaN from an impossible observation on.
    log_likelihood : (...) float64 array

    Examples
    --------
    >>> from gpustats.hmm import Gaussian
    >>> model = Model([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], Gaussian([0, 3], [1, 1]))
    >>> filter([1.6], model, after=filter([0.0], model)).probabilities.round(6)
    array([[0.858534, 0.141466]])
    """
    inputs = Inputs(observations, lengths, predictors, transition_predictors, trials, offset)
    if _general.is_needed(inputs, model):
        return _filter_general(_general.scope(inputs, model), after, dtype, device, check)
    model = require_model(model)
    go_on = after is not None and lengths is None
    sequences, entries = Sequences.under(observations, lengths, model, go_on=go_on), None
    if after is not None:
        entries = _entries_after(after, model)
        sequences = sequences.entered("after", entries.shape[:-1])
    with Call(BACKENDS, device, check, sequences.observations) as call:
        passes = passes_for(call, sequences, model, dtype, entries, table="result")
        leads_on = not model._varies or model._log_matrices.shape[1] >= sequences.n_matrices
        totals, table, ends = passes.forward(keep=True, end=leads_on)
        passes.refuse_bad_values()
        batch = sequences.batch_shape
        result = Filtered(call.give(table, sequences.rows_shape), call.give(totals, batch))
        result.log_predicted = call.give(ends, batch) if leads_on else None
        return result


def _filter_general(
    scope: Scope, after: Filtered | None, dtype: DTypeLike | None, device: Device, check: bool
) -> Filtered:
    entries = None if after is None else _entries_after(after, scope.model)
    if (
        entries is not None
        and broadcast_batches(after=entries.shape[:-1], observations=scope.batch_shape)
        != scope.batch_shape
    ):
        raise ValueError(
            f"after has batch shape {entries.shape[:-1]}, but the observations {scope.batch_shape}."
        )
    own = Lowered.of(scope, device, check, entries)
    found = filter(own.densities, own.model, lengths=own.lengths, device=device, check=False)
    table = found.probabilities.astype(working_dtype(dtype, scope.rows.x), copy=False)
    result = Filtered(
        table.reshape(*scope.rows_shape, table.shape[-1]), own.by_sequence(found.log_likelihood)
    )
    result.log_predicted = own.by_sequence(found.log_predicted, own.entries)
    return result


def _entries_after(after: Filtered, model: Any) -> np.ndarray:
    checks.require_type(after, "after", Filtered, "what an earlier hmm.filter returned")
    if after.log_predicted is None:
        raise ValueError(
            "after cannot be continued: its transitions ended with its observations. Give the "
            "earlier call as many matrices as steps, so that the last leads on."
        )
    checks.require_trailing(after.log_predicted, "after", (model.n_states,), "to match the model")
    return to_host(after.log_predicted)


@tabular(_MARGINALS, work_of)
def smooth(
    observations: ArrayLike,
    model: Model | GeneralModel,
    *,
    predictors: ArrayLike | None = None,
    transition_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Marginals:
    """The probability of each state at each step, given the whole sequence.

    Parameters
    ----------
    observations : (..., T) or (..., T, D) array
        Symbols or values, as the emission takes them. NaN, or a masked entry, is missing.
    model : Model or GeneralModel
    predictors, transition_predictors, trials, offset
        As for `fit`.
    lengths : (B,) array, optional
        For a ragged batch, `observations` is the B sequences one after another.
    by : (rows,) keys, or several columns of them, optional
        In place of `lengths`, each row's member, in any order. See `gpustats`.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    probabilities : (..., T, S) array
        NaN for a sequence that the model cannot produce.
    log_likelihood : (...) float64 array

    Examples
    --------
    >>> from gpustats.hmm import Gaussian
    >>> model = Model([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], Gaussian([0, 3], [1, 1]))
    >>> smooth([0, np.nan, 3], model).probabilities[1]
    array([0.5, 0.5])
    """
    inputs = Inputs(observations, lengths, predictors, transition_predictors, trials, offset)
    if _general.is_needed(inputs, model):
        scope, n = _general.scope(inputs, model), model.n_states
        found = scope.columns(Mode.SOFT, slice(1, 1 + n), dtype, device, check)
        return Marginals(found.reshape(*scope.rows_shape, n), _totals(scope, device, False))
    model = require_model(model)
    sequences = Sequences.under(observations, lengths, model)
    with Call(BACKENDS, device, check, sequences.observations) as call:
        passes = passes_for(call, sequences, model, dtype, table="result")
        totals, table = passes.smooth()
        passes.refuse_bad_values()
        return Marginals(
            call.give(table, sequences.rows_shape), call.give(totals, sequences.batch_shape)
        )


@tabular(SEQUENCES, work_by_rows)
def forecast(
    observations: ArrayLike,
    model: Model | GeneralModel,
    n_steps: int = 1,
    *,
    future_predictors: ArrayLike | None = None,
    predictors: ArrayLike | None = None,
    transition_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The probability of each state at the steps that follow each sequence.

    Parameters
    ----------
    observations : (..., T) or (..., T, D) array
        Symbols or values, as the emission takes them. NaN, or a masked entry, is missing.
    model : Model or GeneralModel
    n_steps : int
    future_predictors : (..., n_steps, P) array, optional
        The `transition_predictors` of those steps.
    predictors, transition_predictors, trials, offset
        As for `fit`.
    lengths : (B,) array, optional
        For a ragged batch, `observations` is the B sequences one after another.
    by : (rows,) keys, or several columns of them, optional
        In place of `lengths`, each row's member, in any order. See `gpustats`.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (..., n_steps, S) float64 array
        NaN for a sequence that the model cannot produce.

    Examples
    --------
    >>> from gpustats.hmm import Gaussian
    >>> model = Model([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], Gaussian([0, 3], [1, 1]))
    >>> forecast([0, 3], model).round(6)
    array([[0.166732, 0.833268]])
    """
    n_steps = checks.as_integer(n_steps, "n_steps", 1)
    if (future_predictors is None) != (transition_predictors is None):
        raise ValueError(
            "future_predictors must be given beside transition_predictors, and only then."
        )
    inputs = Inputs(observations, lengths, predictors, transition_predictors, trials, offset)
    if _general.is_needed(inputs, model):
        return _forecast_general(
            _general.scope(inputs, model), n_steps, future_predictors, device, check
        )
    model = require_model(model)
    sequences = Sequences.under(observations, lengths, model)
    if sequences.arrangement.by_row and n_steps > 1:
        raise ValueError("With a matrix for each row, a forecast has matrices for one step only.")
    model._require_matrices(sequences.n_matrices + n_steps - 1, "this forecast")
    n_entries = math.prod(sequences.batch_shape) * n_steps * model.n_states
    memory.require_host(8 * n_entries, f"A forecast of {n_steps:,} steps")
    with Call(BACKENDS, device, check, sequences.observations) as call:
        passes = passes_for(call, sequences, model, dtype)
        _, _, ends = passes.forward(keep=False, end=True)
        passes.refuse_bad_values()
        found = _walk(np.exp(to_host(ends)), model, sequences, n_steps)
        return call.hand_over(found.reshape(*sequences.batch_shape, n_steps, model.n_states))


def _forecast_general(
    scope: Scope, n_steps: int, future: ArrayLike | None, device: Device, check: bool
) -> Array:
    model, count, members = scope.model, len(scope.spans), scope.spans["point"]
    memory.require_host(
        8 * count * n_steps * model.outline.n_all, f"A forecast of {n_steps:,} steps"
    )
    n_predictors, z = model.outline.n_gate_predictors, np.zeros((count, n_steps, 0))
    if future is not None:
        z = checks.finite_parameter(as_rows(future, "future_predictors"), "future_predictors")
        checks.require_trailing(
            z, "future_predictors", (n_steps, n_predictors or 0), "for the steps and the predictors"
        )
        broadcast_batches(future_predictors=z.shape[:-2], observations=scope.batch_shape)
        z = z.reshape(-1, *z.shape[-2:])[positions(z.shape[:-2], scope.batch_shape)]
    ends = _filter_general(scope, None, None, device, check).log_predicted
    now, steps = np.exp(to_host(ends)).reshape(count, model.outline.n_all), []
    # Its end is the next state already, unless the move depends on predictors.
    is_ahead = (scope.spans["n_rows"] == 0) | (n_predictors is None)
    for step in range(n_steps):
        moves = np.exp(log_gates(n_predictors, model._flat()["transition"], members, z[:, step].T))
        steps.append(
            now := np.where(is_ahead[:, None] & (step == 0), now, (now[:, None] @ moves)[:, 0])
        )
    found = np.stack(steps, axis=1).reshape(*scope.batch_shape, n_steps, model.outline.n_all)
    return namespace(ends).asarray(found)


def _walk(first: np.ndarray, model: Model, sequences: Sequences, n_steps: int) -> np.ndarray:
    found, tasks = np.empty((len(first), n_steps, model.n_states)), sequences.arrangement.tasks()
    with np.errstate(invalid="ignore"):
        found[:, 0] = first / first.sum(axis=1, keepdims=True)
    models = tasks["model"] if model.batch_shape else 0
    for ahead in range(1, n_steps):
        if model._varies or ahead == 1:
            steps = tasks["n_steps"] + ahead - 1 if model._varies else 0
            matrices = np.exp(model._log_matrices[models, steps])
        found[:, ahead] = (found[:, ahead - 1, None] @ matrices)[:, 0]
    return found
