"""The log-likelihood's gradient, which is that of EM's objective at the current model."""

import numpy as np
from numpy.typing import DTypeLike

from gpustats._latent.rows import Inputs
from gpustats._runtime.arrays import ArrayLike
from gpustats._runtime.device import Device
from gpustats._runtime.joining import summed
from gpustats._runtime.spreading import Arguments, Work
from gpustats._runtime.tabular import tabular
from gpustats.hmm import _general
from gpustats.hmm._backend import BACKENDS, Call
from gpustats.hmm._data import Sequences, pooled_work_of
from gpustats.hmm._opening import passes_for
from gpustats.hmm._records import Counts
from gpustats.hmm._tables import POOLED
from gpustats.hmm.emissions.base import logit_gradient
from gpustats.hmm.general import GeneralModel
from gpustats.hmm.model import Model, require_model
from gpustats.hmm.results import ValueAndGradient


def _work_of(arguments: Arguments) -> Work | None:
    """One model's value and gradient are the sums of those for the chunks."""
    work = pooled_work_of(arguments)
    if work is None or arguments["model"].batch_shape:
        return work
    return work._replace(pooled_by=None, merge=summed)


@tabular(POOLED, _work_of)
def log_likelihood_and_gradient(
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
) -> ValueAndGradient:
    """The total log-likelihood of the sequences that share each model, and its gradient.

    Parameters
    ----------
    observations : (..., T) or (..., T, D) array
        Symbols or values, as the emission takes them. NaN, or a masked entry, is missing.
    model : Model or GeneralModel
    predictors, transition_predictors, trials, offset, sample_weight
        As for `fit`.
    lengths : (B,) array, optional
        For a ragged batch, `observations` is the B sequences one after another.
    by : (rows,) keys, or several columns of them, optional
        In place of `lengths`, each row's member, in any order. See `gpustats`.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    value : float64 array of the model's batch shape
    gradient : dict of float64 arrays
        Under each parameter's name, and in its shape. For "initial", "transition", "probabilities"
        and "weights" it is with respect to their logits; for "means", "covariances" and "rates",
        to themselves. NaN for a model that cannot produce one of its sequences. A general model's
        is by the names of its `parameters`, and likewise by logits only for rows of probabilities.

    Examples
    --------
    >>> from gpustats.hmm import Poisson
    >>> log_likelihood_and_gradient([3, 5], Model([1], [[1]], Poisson([2]))).gradient["rates"]
    array([[2.]])
    """
    inputs = Inputs(
        observations, lengths, predictors, transition_predictors, trials, offset, sample_weight
    )
    if _general.is_needed(inputs, model):
        scope = _general.scope(inputs, model, may_be_lazy=True)
        total, slopes = scope.gradient(device, check)
        return ValueAndGradient(
            total,
            slopes
            if type(model) is GeneralModel
            else _general.by_classic_names(slopes, scope.model, True),
        )
    model = require_model(model)
    sequences = Sequences.under(observations, lengths, model)
    with Call(BACKENDS, device, check, sequences.observations) as call, np.errstate(all="ignore"):
        passes, n_matrices = (
            passes_for(call, sequences, model, dtype, table="scratch"),
            model._log_matrices.shape[1],
        )
        rows = passes.count(n_matrices)
        passes.refuse_bad_values()
        rows[~np.isfinite(rows[:, 0]), 1:] = np.nan
        counts = Counts.of(rows.reshape(*model.batch_shape, rows.shape[1]), model, n_matrices)
        transitions = counts.transition.reshape(model.log_transition.shape)
        gradient = {
            "initial": logit_gradient(counts.initial, model.log_initial),
            "transition": logit_gradient(transitions, model.log_transition),
        } | model.emission._gradient(counts.emission)
        total, *arrays = call.hand_over_all(counts.log_likelihood.copy(), *gradient.values())
        return ValueAndGradient(total, dict(zip(gradient, arrays, strict=True)))
