"""The likelihood of sequences, and the probabilities of their states."""

import math

import numpy as np
from numpy.typing import DTypeLike

from gpustats._runtime import checks, memory
from gpustats._runtime.arrays import Array, ArrayLike, to_host
from gpustats._runtime.device import Device
from gpustats._runtime.tabular import tabular
from gpustats.hmm._backend import BACKENDS, Call
from gpustats.hmm._sequences import Sequences, work_of
from gpustats.hmm._streamed import passes_for
from gpustats.hmm._tables import SEQUENCES
from gpustats.hmm.model import Model
from gpustats.hmm.results import Filtered, Marginals

_MARGINALS = SEQUENCES._replace(by_row={"probabilities": -2})


@tabular(SEQUENCES, work_of)
def log_likelihood(
    observations: ArrayLike,
    model: Model,
    *,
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
    model : Model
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
    sequences = Sequences.under(observations, lengths, model)
    with Call(BACKENDS, device, check, sequences.observations) as call:
        passes = passes_for(call, sequences, model, dtype)
        totals, _, _ = passes.forward(keep=False, end=False)
        passes.refuse_bad_values()
        return call.give(totals, sequences.batch_shape)


@tabular(_MARGINALS, work_of)
def filter(
    observations: ArrayLike,
    model: Model,
    *,
    after: Filtered | None = None,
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
    model : Model
    after : Filtered, optional
        An earlier result, whose sequences these continue. It takes the place of `model.initial`,
        and the log-likelihood is that of the new observations given the earlier ones.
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


def _entries_after(after: Filtered, model: Model) -> np.ndarray:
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
    model: Model,
    *,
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
    model : Model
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
    sequences = Sequences.under(observations, lengths, model)
    with Call(BACKENDS, device, check, sequences.observations) as call:
        passes = passes_for(call, sequences, model, dtype, table="result")
        totals, table = passes.smooth()
        passes.refuse_bad_values()
        return Marginals(
            call.give(table, sequences.rows_shape), call.give(totals, sequences.batch_shape)
        )


@tabular(SEQUENCES, work_of)
def forecast(
    observations: ArrayLike,
    model: Model,
    n_steps: int = 1,
    *,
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
    model : Model
    n_steps : int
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
    sequences = Sequences.under(observations, lengths, model)
    n_steps = checks.as_integer(n_steps, "n_steps", 1)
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
