"""Paths of states: the likeliest, or draws from the posterior."""

import functools

import numpy as np
from numpy.typing import DTypeLike

from gpustats._latent.rows import Inputs
from gpustats._runtime import checks
from gpustats._runtime.arrays import FLOAT64, Array, ArrayLike
from gpustats._runtime.device import Device
from gpustats._runtime.philox import Rng, key_from
from gpustats._runtime.tabular import tabular
from gpustats.hmm import _general
from gpustats.hmm._backend import BACKENDS, Call
from gpustats.hmm._data import Sequences, work_by_rows
from gpustats.hmm._opening import passes_for
from gpustats.hmm._precomputed import Lowered
from gpustats.hmm._records import PathRule
from gpustats.hmm._tables import SEQUENCES
from gpustats.hmm.general import GeneralModel
from gpustats.hmm.model import Model, require_model
from gpustats.hmm.results import Decoding


@tabular(SEQUENCES._replace(by_row={"path": -1}), work_by_rows)
def viterbi(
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
) -> Decoding:
    """The likeliest path of states through each sequence.

    Where paths tie, rounding decides between them.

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
    path : (..., T) int64 array
        -1 throughout a sequence that the model cannot produce.
    log_probability : (...) float64 array
        Of the path and the observations together.

    Examples
    --------
    >>> from gpustats.hmm import Gaussian
    >>> model = Model([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], Gaussian([0, 3], [1, 1]))
    >>> viterbi([0, 0, 1.6, 0, 3, 3], model).path
    array([0, 0, 0, 0, 1, 1])
    """
    inputs = Inputs(observations, lengths, predictors, transition_predictors, trials, offset)
    if _general.is_needed(inputs, model):
        own = Lowered.of(_general.scope(inputs, model), device, check)
        found = viterbi(own.densities, own.model, lengths=own.lengths, device=device, check=False)
        return Decoding(
            found.path.reshape(own.scope.rows_shape), own.by_sequence(found.log_probability)
        )
    model = require_model(model)
    sequences = Sequences.under(observations, lengths, model)
    with Call(BACKENDS, device, check, sequences.observations) as call:
        passes = passes_for(call, sequences, model, dtype, table="scratch", n_paths=1)
        totals, paths = passes.paths(PathRule.BEST, 1, np.uint64(0))
        passes.refuse_bad_values()
        path = call.hand_over(paths.reshape(sequences.rows_shape))
        return Decoding(path, call.give(totals, sequences.batch_shape))


@tabular(SEQUENCES._replace(by_row={"": -1}), functools.partial(work_by_rows, n_draw_axes=1))
def sample_paths(
    observations: ArrayLike,
    model: Model | GeneralModel,
    n_paths: int = 1,
    *,
    predictors: ArrayLike | None = None,
    transition_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    rng: Rng = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """Paths of states drawn from their posterior. It always computes in float64.

    Parameters
    ----------
    observations : (..., T) or (..., T, D) array
        Symbols or values, as the emission takes them. NaN, or a masked entry, is missing.
    model : Model or GeneralModel
    n_paths : int
    predictors, transition_predictors, trials, offset
        As for `fit`.
    lengths : (B,) array, optional
        For a ragged batch, `observations` is the B sequences one after another.
    by : (rows,) keys, or several columns of them, optional
        In place of `lengths`, each row's member, in any order. See `gpustats`.
    rng, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (n_paths, ..., T) int64 array
        -1 throughout a sequence that the model cannot produce.

    Examples
    --------
    >>> from gpustats.hmm import Gaussian
    >>> model = Model([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], Gaussian([0, 3], [1, 1]))
    >>> sample_paths([-5, 9, 9], model, 2, rng=0)
    array([[0, 1, 1],
           [0, 1, 1]])
    """
    inputs = Inputs(observations, lengths, predictors, transition_predictors, trials, offset)
    if _general.is_needed(inputs, model):
        own = Lowered.of(_general.scope(inputs, model), device, check)
        found = sample_paths(
            own.densities,
            own.model,
            n_paths,
            lengths=own.lengths,
            rng=rng,
            device=device,
            check=False,
        )
        return found.reshape(n_paths, *own.scope.rows_shape)
    model = require_model(model)
    sequences = Sequences.under(observations, lengths, model)
    n_paths, key = checks.as_integer(n_paths, "n_paths", 1, 2**31), key_from(rng)
    with Call(BACKENDS, device, check, sequences.observations) as call:
        passes = passes_for(call, sequences, model, FLOAT64, table="scratch", n_paths=n_paths)
        _, paths = passes.paths(PathRule.SUM, n_paths, key)
        passes.refuse_bad_values()
        return call.hand_over(paths.reshape(n_paths, *sequences.rows_shape))
