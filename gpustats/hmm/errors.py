"""Standard errors of a hidden Markov model's parameters."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpustats._fitting import errors
from gpustats._fitting.errors import Reason, StandardErrors
from gpustats._latent import errors as general_errors
from gpustats._latent.rows import Inputs
from gpustats._runtime.arrays import FLOAT64, ArrayLike
from gpustats._runtime.device import Device
from gpustats._runtime.progress import Progress
from gpustats._runtime.tabular import tabular
from gpustats.hmm import _general, _points, _update
from gpustats.hmm._chunked import call_for, chunked
from gpustats.hmm._data import Sequences, pooled_work_of
from gpustats.hmm._race import Job
from gpustats.hmm._surface import Chains
from gpustats.hmm._tables import POOLED
from gpustats.hmm.general import GeneralModel
from gpustats.hmm.model import Model


@tabular(POOLED, pooled_work_of)
def standard_errors(
    observations: ArrayLike,
    model: Model | GeneralModel,
    *,
    fixed: str | Iterable[str] = (),
    predictors: ArrayLike | None = None,
    transition_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    device: Device = None,
    check: bool = True,
) -> StandardErrors:
    """Standard errors from the observed information, for a model fitted to these sequences.

    ``fit.standard_errors()`` calls this with the fit's own data. It takes two passes over the data
    for each parameter, in float64.

    Parameters
    ----------
    observations : (..., T) or (..., T, D) array
    model : Model or GeneralModel
        The sequences that share it are pooled.
    fixed, predictors, transition_predictors, trials, offset, sample_weight, lengths, by
        As they were for `fit`. A sequence's weight counts as that many sequences.
    device, check
        The common options; see `gpustats`.

    Returns
    -------
    StandardErrors
        A dict by "initial", "transition" and the names of the emission's parameters. Where an error
        is NaN, its `reasons` say why. The others are then given that whatever is held or on a
        boundary stays there, as the initial probabilities of a single sequence are.

    Examples
    --------
    >>> from gpustats.hmm import Poisson
    >>> standard_errors([3, 5, 4, 4], Model([1], [[1]], Poisson([4])))["rates"].round(3)
    array([[1.]])
    """
    inputs = Inputs(
        observations, lengths, predictors, transition_predictors, trials, offset, sample_weight
    )
    if not _general.is_needed(inputs, model):
        return _of_classic(
            Sequences.lazily(Sequences.under, observations, lengths, model),
            model,
            fixed,
            device,
            check,
        )
    scope = _general.scope(inputs, model, may_be_lazy=True)
    found = general_errors.standard_errors(scope, fixed, device, check)
    return (
        found
        if type(model) is GeneralModel
        else found.mapped(lambda own: _general.by_classic_names(own, scope.model))
    )


def _estimates(model: Model) -> dict[str, np.ndarray]:
    gates = {"initial": model.initial} | (
        {} if model._varies else {"transition": np.asarray(model.transition)}
    )
    return gates | {name: getattr(model.emission, name) for name in model.emission._NAMES}


@np.errstate(all="ignore")
def _of_classic(
    sequences: Sequences, model: Any, fixed: Any, device: Device, check: bool
) -> StandardErrors:
    update = _update.checked_update(type(model.emission), fixed, None, None)
    batch = sequences.arrangement.model_shape
    flat, tasks, parts = model._broadcast_to(batch)._flat(), sequences.arrangement.tasks(), []
    held = {
        name: np.full(own.shape[1:], name in update.fixed) for name, own in _estimates(flat).items()
    }
    borrows = (np.bincount(tasks["model"], tasks["n_steps"], len(flat)) == 0)[tasks["model"]]
    tasks["first_row"][borrows], tasks["n_steps"][borrows] = (
        0,
        1,
    )  # Every model needs a row to go through.
    with call_for(sequences, device, check) as call:
        job = Job(
            call,
            sequences,
            tasks,
            chunked(sequences, model.n_states, not batch),
            FLOAT64,
            device,
            check,
        )
        points = _points.pack(flat)
        for span in errors.spans(math.prod(batch), 2 * points.shape[1]) if len(flat) else ():
            owners = np.arange(span.start, span.stop)
            chains = Chains(
                job.counter(flat, 2 * points.shape[1]),
                flat,
                job.n_rows,
                False,
                update,
                Progress("", 0, False),
            )
            verdicts = np.where(chains.is_collapsed(points[span], owners), Reason.COLLAPSED, 0)
            parts.append(
                errors.from_information(
                    chains,
                    points[span],
                    lambda own: _estimates(_points.unpack(flat, own)),
                    verdicts,
                    owners=owners,
                )
            )
    return StandardErrors.of(parts, held, batch)


def refer(result: Any, arguments: Callable[[], dict[str, Any]]) -> None:
    """Lets a fit, or each of a selection's, find its standard errors."""
    for fit in getattr(result, "fits", [result]):
        fit._refer_to(standard_errors, arguments)
