"""Baum-Welch: one step, or a whole fit."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpustats._fitting.conjugate import Prior
from gpustats._fitting.racing import checked_n_init
from gpustats._fitting.stopping import Limits, Stop
from gpustats._latent import search, spreading
from gpustats._latent.rows import Inputs
from gpustats._runtime import checks, chunks, pieces, share
from gpustats._runtime.arrays import Array, ArrayLike, Shape, to_host, working_dtype
from gpustats._runtime.device import Device
from gpustats._runtime.philox import Rng, key_from
from gpustats._runtime.progress import Progress
from gpustats._runtime.spreading import Arguments, Work
from gpustats._runtime.tabular import tabular
from gpustats.distributions._gaussian.covariances import COVARIANCE_AXES
from gpustats.hmm import _diagnosis, _general, _search, _starts, _update, errors
from gpustats.hmm._backend import Call
from gpustats.hmm._chunked import ChunkedRows, call_for, chunked, expected_counts
from gpustats.hmm._data import Sequences, axes_of, pooled_work_of, refuse_a_column, work_of
from gpustats.hmm._race import Job, Race
from gpustats.hmm._tables import POOLED
from gpustats.hmm.emissions import Categorical, Gaussian, Mixture, Multinomial, Poisson
from gpustats.hmm.general import GeneralModel
from gpustats.hmm.model import Model, require_model
from gpustats.hmm.results import EMStep, Fit

_OPTIONS_OF = {
    Categorical: ("n_symbols", "missing"),
    Gaussian: ("covariance_type",),
    Mixture: ("covariance_type", "n_components"),
    Multinomial: (),
    Poisson: (),
}
_MOST_SYMBOLS_FOUND = 2**24


@tabular(POOLED, pooled_work_of)
def em_step(
    observations: ArrayLike,
    model: Model | GeneralModel,
    *,
    fixed: str | Iterable[str] = (),
    prior: Prior | None = None,
    variance_floor: float | None = None,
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
) -> EMStep:
    """One iteration of Baum-Welch. The sequences that share a model are pooled.

    Parameters
    ----------
    observations : (..., T) or (..., T, D) array
        Symbols or values, as the emission takes them. NaN, or a masked entry, is missing.
    model : Model or GeneralModel
    fixed, prior, variance_floor
        As for `fit`.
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
    model : Model
        With the batch shape of the one passed in.
    log_likelihood : float64 array of that shape
        The total over each model's sequences, under the model passed in.

    Examples
    --------
    >>> model = Model([1], [[1]], Poisson([1]))
    >>> em_step([[[2], [3]], [[4], [7]]], model).model.emission.rates
    array([[4.]])
    """
    inputs = Inputs(
        observations, lengths, predictors, transition_predictors, trials, offset, sample_weight
    )
    if _general.is_needed(inputs, model):
        sums, used = _general.scope(inputs, model, may_be_lazy=True).statistics(device, check)
        following = _general.updated(sums, fixed, prior, variance_floor)
        return EMStep(following, used.hand_over(np.array(sums.log_likelihood)))
    model = require_model(model)
    sequences = Sequences.lazily(Sequences.under, observations, lengths, model)
    update = _update.checked_update(type(model.emission), fixed, prior, variance_floor)
    with call_for(sequences, device, check) as call:
        counts = expected_counts(call, sequences, model, dtype, device, check)
        updated, marks = _update.maximise(model, counts, update)
        _diagnosis.report_failures(updated.failed & ~model.failed)
        _diagnosis.report_marks(marks)
        return EMStep(updated, *call.hand_over_all(counts.log_likelihood.copy()))


def work_of_fit(arguments: Arguments) -> Work | None:
    """One model for all the sequences is fitted from the chunks' counts instead."""
    shared, init = arguments["shared"], arguments["init"]
    if init is not None:
        checks.require_type(init, "init", Model | GeneralModel, "an hmm.Model")
        work = work_of(arguments | {"model": init})
        return work and work._replace(pooled_by="init" if shared else None)
    if shared:
        return None
    symbols = arguments["emission"] is Categorical
    lazy = chunks.as_dask(arguments["observations"])
    if symbols and arguments["n_symbols"] is None and lazy is not None:
        arguments["n_symbols"] = _count_symbols_in(chunks.Chunks([lazy]), arguments["missing"])
    if _general.names_distributions(arguments["emission"]):
        spreading.settle_categories(arguments, "observations", "emission")
    return Work(axes_of(arguments, symbols))


FITTED = POOLED._replace(afterwards=errors.refer)


@tabular(FITTED, work_of_fit)
def fit(
    observations: ArrayLike,
    n_states: int,
    *,
    emission: Any = None,
    covariance_type: str | None = None,
    n_components: int | None = None,
    n_symbols: int | None = None,
    missing: int | str | None = None,
    initial: str | None = None,
    shared: bool | ArrayLike = True,
    init: Model | GeneralModel | None = None,
    n_init: int | None = None,
    max_iter: int | None = None,
    tol: float | None = None,
    fixed: str | Iterable[str] = (),
    prior: Prior | None = None,
    variance_floor: float | None = None,
    predictors: ArrayLike | None = None,
    transition_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    by: ArrayLike | None = None,
    rng: Rng = None,
    progress: bool = True,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Fit:
    """Fits hidden Markov models by Baum-Welch. Probabilities and rates of zero stay zero.

    Parameters
    ----------
    observations : (..., T) or (..., T, D) array
        Symbols or values, as the emission takes them. NaN, or a masked entry, is missing.
        They may be a Dask array, or larger than the card.
    n_states : int
    emission : class
        `Gaussian`, `Mixture`, `Categorical`, `Poisson` or `Multinomial`. The default is
        `Categorical` for text or categories, and else `Gaussian`. Or else a class of
        `distributions`, or a tuple with one for each column, as for `mixture.fit`.
    covariance_type : str
        For `Gaussian` and `Mixture`; "diag" by default. For the multivariate normal and t of
        `distributions` it is "full" by default.
    n_components : int
        For `Mixture`, the Gaussians in each state; 2 by default.
    n_symbols, missing : int
        For `Categorical`: V, by default one more than the largest symbol, and a marker of gaps.
    initial : "stationary", optional
        The chain then starts from the stationary distribution of its transitions.
    shared : bool, or keys
        True fits one model to all the sequences, or one for each member of `init`. False fits one
        to each sequence. With a key for each row or each sequence, those with the same key share.
    init : Model or GeneralModel, optional
        The start, which also settles the emission. Without it, starts of several kinds race, and
        the fitted states are in order of their first mean.
    n_init : int, optional
        The least number of starts that race, or 1 for a single start by k-means. By default the
        size of the job decides.
    max_iter : int, optional
        The most iterations after the race: 2,000 by default, or 100 beside a `tol`.
    tol : float, optional
        By default EM is accelerated, and goes on until it is within 0.1 nats of its maximum. With
        a `tol` it takes plain steps until the log-likelihood per row changes by less than that.
    fixed : str or list of str
        Parameters that keep their starting values: "initial", "transition", "emission", or one of
        the emission's, such as "means". `TimeVarying` transitions always do.
    prior : Prior, optional
    variance_floor : float, optional
        No variance, in any direction, goes below this fraction of the data's. The default is
        1e-10, but spares a state of distinct rows that a glitch or a far state dwarfs.
    predictors : (..., T, P) array, optional
        Makes each state a `distributions.Regression` on these. An intercept is always added.
    transition_predictors : (..., T, Q) array, optional
        Makes the transitions `Logistic` in these. Row t leads into step t, so the first is unused.
    trials, offset : number, (..., T) or (..., T, D) array, optional
        Each row's binomial n, and what is added on the link's scale: the log of an exposure.
    sample_weight : (...) array, optional
        How many times each sequence counts. With `by`, it is repeated in each of a sequence's rows.
    lengths : (B,) array, optional
        For a ragged batch, `observations` is the B sequences one after another.
    by : (rows,) keys, or several columns of them, optional
        In place of `lengths`, each row's member, in any order. See `gpustats`.
    rng, progress, dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    Fit

    Examples
    --------
    >>> fit([1, 0, 2, 1, 30, 28, 32, 30], 2, emission=Poisson, rng=0).model.emission.rates.round(3)
    array([[ 1.],
           [30.]])
    """
    n_states, limits = checks.as_integer(n_states, "n_states", 1), Limits.checked(max_iter, tol)
    n_init = checked_n_init(n_init)
    options = {
        "covariance_type": covariance_type,
        "n_components": n_components,
        "n_symbols": n_symbols,
        "missing": missing,
    }
    options = {name: value for name, value in options.items() if value is not None}
    inputs = Inputs(
        observations, lengths, predictors, transition_predictors, trials, offset, sample_weight
    )
    if (
        initial is not None
        or _general.names_distributions(emission)
        or _general.is_needed(inputs, init)
    ):
        _general.refuse_a_floor(variance_floor)
        working_dtype(dtype)
        request, takes_symbols = _general.request(emission, n_states, initial, init, fixed, options)
        settings = search.Settings(limits, n_init, prior, key_from(0 if init else rng))
        return _general.fit(
            inputs, request, takes_symbols, bool(shared), settings, progress, device, check
        )

    assert not isinstance(init, GeneralModel)
    kind = _checked_kind(emission, init, n_states, n_init, options)
    update = _update.checked_update(kind, fixed, prior, variance_floor)
    if init is None:
        sequences = Sequences.lazily(Sequences.of, observations, lengths, kind is Categorical)
    else:
        sequences = Sequences.lazily(Sequences.under, observations, lengths, init, "init")
    if kind is Categorical and lengths is None and sequences.observations.shape[1:] == (1,):
        refuse_a_column(sequences.observations)
    start_failed = np.False_ if init is None else init.failed
    batch = sequences.arrangement.model_shape if shared else sequences.batch_shape
    tasks = sequences.arrangement._replace(model_shape=batch).tasks()
    n_rows = np.bincount(tasks["model"], tasks["n_steps"], math.prod(batch)).reshape(batch)
    mixed = checks.as_integer(options.get("n_components", 1), "n_components", 1)
    least = 1 if init is not None else n_states * mixed
    unusable = np.array(n_rows < least)
    if unusable.size and unusable.all() and not (share.current() and n_rows.any()):
        raise ValueError(
            f"observations has {int(n_rows.max()) or 'no'} rows{' at most' * bool(batch)} to fit"
            f"{f', which is too few for {least} states or Gaussians' * (least > 1)}."
        )
    borrows = (n_rows.reshape(-1) == 0)[tasks["model"]]  # Every model needs a row to go through.
    tasks["first_row"][borrows], tasks["n_steps"][borrows] = 0, 1

    in_chunks = chunked(sequences, n_states, not batch)
    bar = Progress("hmm.fit", limits.max_iter * (init is not None and tol is not None), progress)
    with bar, call_for(sequences, device, check) as call:
        job = Job(call, sequences, tasks, in_chunks, dtype, device, check)
        if init is None:
            shape, key = (
                _checked_shape(sequences, in_chunks, kind, n_states, options),
                key_from(rng),
            )
            start = _starts.first_starts(call, job.sampler, shape, key)
            unusable.flat[job.sampler.lacking] = True
            race = Race(shape, n_init, update.fixed, key, orders_states=True)
            result = _search.fit(job, start, race, update, limits, bar)
        else:
            result = _search.fit(job, init._broadcast_to(batch)._flat(), None, update, limits, bar)
        result = _handed_over(call, _failed_for(result, unusable.reshape(-1)), batch)

    bar.raise_if_interrupted(result)
    _diagnosis.report_failures(result.model.failed & ~start_failed, unusable)
    limits.report(np.asarray(result.stop_reason))
    _diagnosis.report_marks(_update.Marks(result.unvisited, result.collapsed))
    return result


def _checked_kind(
    emission: Any, init: Model | None, n_states: int, n_init: int | None, options: dict[str, Any]
) -> type:
    if init is not None:
        require_model(init, "init")
        kind = type(init.emission)
        if n_init not in (None, 1):
            raise ValueError(f"n_init is {n_init}, but every start from init would be the same.")
        own = {name: getattr(init.emission, name, None) for name in options}
        own |= {"n_states": init.n_states, "emission": kind}
        for name, value in (options | {"n_states": n_states, "emission": emission or kind}).items():
            if value != own[name]:
                raise ValueError(f"{name} is {value!r}, but that of init is {own[name]!r}.")
        return kind
    kind = Gaussian if emission is None else emission
    if not isinstance(kind, type) or kind not in _OPTIONS_OF:
        names = ", ".join(f"hmm.{own.__name__}" for own in _OPTIONS_OF)
        raise TypeError(
            f"emission is {kind!r}; pass one of the classes {names}, a class of "
            "gpustats.distributions, or a model as init."
        )
    for name in options.keys() - _OPTIONS_OF[kind]:
        raise ValueError(f"{name} does not apply to {kind.__name__} emissions.")
    return kind


def _checked_shape(
    sequences: Sequences,
    in_chunks: ChunkedRows | None,
    kind: type,
    n_states: int,
    options: dict[str, Any],
) -> _starts.Shape:
    if kind is Categorical:
        missing, count = options.get("missing"), options.get("n_symbols")
        if count is None and in_chunks:
            count = _count_symbols_in(in_chunks.chunks, missing)
        elif count is None:
            count = count_symbols(sequences.observations, missing)
        return _starts.Shape(
            kind, n_states, checks.as_integer(count, "n_symbols", 1), missing=missing
        )
    covariance_type = options.get("covariance_type", "diag")
    checks.require_choice(covariance_type, "covariance_type", *COVARIANCE_AXES)
    n_components = checks.as_integer(
        options.get("n_components", 1 + (kind is Mixture)), "n_components", 1
    )
    return _starts.Shape(kind, n_states, sequences.row_shape[0], covariance_type, n_components)


def _count_symbols_in(parts: chunks.Chunks, missing: Any) -> int:
    return parts.reduce(lambda _, chunk: count_symbols(chunk, missing), max)


def count_symbols(observations: Array, missing: Any) -> int:
    flat, largest = observations.reshape(-1), 0
    for span in pieces.spans(flat.size, pieces.CPU_PIECE_BYTES):
        piece = to_host(flat[span])
        counted = np.isfinite(piece) & (True if missing is None else piece != missing)
        largest = max(largest, int(piece.max(initial=0, where=counted)))
    if largest >= _MOST_SYMBOLS_FOUND:
        raise ValueError(
            f"observations holds the symbol {largest}. Number the symbols from 0, as "
            "np.unique(..., return_inverse=True) does, or state n_symbols."
        )
    return largest + 1


def _failed_for(result: Fit, failed: np.ndarray) -> Fit:
    if not failed.any():
        return result
    blanks = {"log_likelihood": np.nan, "history": np.nan, "stop_reason": Stop.NAMES[Stop.FAILED]}
    blanks |= {"n_iter": 0, "converged": False, "unvisited": False, "collapsed": False}
    fields = {
        name: np.where(failed, blank, getattr(result, name).T).T for name, blank in blanks.items()
    }
    return Fit(_update.with_failures(result.model, failed), **fields)


def _handed_over(call: Call, result: Fit, batch: Shape) -> Fit:
    result = result[np.arange(len(result)).reshape(batch)]
    history = result.history[..., : 1 + int(result.n_iter.max(initial=0))]
    found = result.log_likelihood, history, result.n_iter, result.converged
    names = "log_likelihood", "history", "n_iter", "converged"
    handed = call.hand_over_all(*map(np.asarray, found))
    return dataclasses.replace(result, **dict(zip(names, handed, strict=True)))
