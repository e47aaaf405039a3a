"""Pseudo-residuals, for checking a model against its data. They are computed on the host."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpustats import distributions
from gpustats._latent.rows import Inputs
from gpustats._latent.rowwise import Rowwise, marginals_of
from gpustats._runtime import philox, slices
from gpustats._runtime.arrays import FLOAT64, Array, ArrayLike, is_on_gpu, namespace, to_host
from gpustats._runtime.device import Device
from gpustats._runtime.philox import Rng
from gpustats._runtime.tabular import Translation, tabular
from gpustats.distributions import Distribution
from gpustats.distributions._formulas import normal_quantile
from gpustats.hmm import _general
from gpustats.hmm._data import Sequences
from gpustats.hmm._tables import SEQUENCES
from gpustats.hmm.emissions import Categorical, Multinomial, Poisson, Precomputed
from gpustats.hmm.general import GeneralModel
from gpustats.hmm.inference import filter
from gpustats.hmm.model import Model, require_model

# For a state: each column's log weights (rows, M) and its distribution at each row (rows, M).
_Marginals = Callable[[int], Iterator[tuple[Any, Distribution]]]


def _by_rows_axis(call: Translation) -> None:
    assert SEQUENCES.after_rows is not None
    SEQUENCES.after_rows(call)
    if call.n_row_axes == 0 or getattr(call.arguments["model"], "_takes_symbols", False):
        call.roles = call.roles._replace(by_row={"": -1}, by_column={})


@tabular(SEQUENCES._replace(by_row={"": -2}, by_column={"": -1}, after_rows=_by_rows_axis))
def residuals(
    observations: ArrayLike,
    model: Model | GeneralModel,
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
    """Each entry's normal quantile under its forecast from the earlier steps.

    If the model is right, a column's residuals are independent standard normals. A count, a symbol
    or an inflated zero has a range of quantiles, and gets one drawn from that range. An angle is
    measured from -pi.

    Parameters
    ----------
    observations : (..., T) or (..., T, D) array
    model : Model or GeneralModel
    predictors, transition_predictors, trials, offset, lengths, by
        As for `fit`.
    rng, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (..., T, D) float64 array, or (..., T) for symbols
        NaN where an entry is missing.

    Examples
    --------
    >>> from gpustats.hmm import Gaussian
    >>> residuals([1.0, 7.0], Model([1], [[1]], Gaussian([3], [[4]]))).round(3)
    array([[-1.],
           [ 2.]])
    """
    inputs = Inputs(observations, lengths, predictors, transition_predictors, trials, offset)
    key = philox.key_from(rng)
    if type(getattr(model, "emission", None)) is Precomputed:
        raise TypeError("model has Precomputed emissions, whose distributions we do not know.")
    options: dict[str, Any] = inputs.as_options(True) | {
        "dtype": FLOAT64,
        "device": device,
        "check": check,
    }
    found = filter(observations, model, **options).probabilities
    filtered = to_host(found).reshape(-1, model.n_states)
    with np.errstate(all="ignore"):
        if _general.is_needed(inputs, model):
            x, lengths, initial, moves, marginals = _of_general(inputs, model)
        else:
            x, lengths, initial, moves, marginals = _of_classic(
                Sequences.under(observations, lengths, require_model(model)), model
            )
        predicted = (np.roll(filtered, 1, axis=0)[:, None] @ moves)[:, 0]
        predicted[(lengths.cumsum() - lengths)[lengths > 0]] = initial[lengths > 0]
        members = np.arange(len(lengths)).repeat(lengths)
        steps = slices.row_numbers(0 * lengths, lengths)
        words = philox.words_at(
            key, members, np.arange(len(x))[:, None], steps, philox.Site.EMISSION
        )
        quantiles = _quantiles(x, np.log(predicted), marginals, philox.uniform(words[..., 0]))
    has_columns = not (
        getattr(model, "_takes_symbols", False) or type(model.emission) is Categorical
    )
    quantiles = np.ascontiguousarray(quantiles.T).reshape(
        *found.shape[:-1], *[len(x)] * has_columns
    )
    return namespace(found).asarray(quantiles) if is_on_gpu(found) else quantiles


def _quantiles(
    x: np.ndarray, log_predicted: np.ndarray, marginals: _Marginals, uniforms: np.ndarray
) -> np.ndarray:
    """For (D, rows) entries."""
    tails = np.full((2, *x.shape), -np.inf)
    for state, log_share in enumerate(log_predicted.T):
        for d, (log_weights, own) in enumerate(marginals(state)):
            found = _log_tails(own, x[d])
            if own.is_discrete or isinstance(own, distributions.ZeroInflated):
                # Of a density with extra zeros, only zero differs from the value just below it.
                before = np.nextafter(x[d] if own.is_discrete else np.zeros(1), -np.inf)
                mixed = np.logaddexp(
                    found + np.log(uniforms[d]), _log_tails(own, before) + np.log1p(-uniforms[d])
                )
                found = np.where(own.is_discrete | (x[d] == 0), mixed, found)
            found = np.logaddexp.reduce(found + log_weights, axis=1)
            tails[:, d] = np.logaddexp(tails[:, d], found + log_share)
    return np.where(np.isnan(x), np.nan, normal_quantile(*np.minimum(tails, 0)))


def _log_tails(distribution: Distribution, x: np.ndarray) -> np.ndarray:
    """(2, M, rows)."""
    if isinstance(distribution, distributions.VonMises):
        found = _log_tails_of_angles(distribution, x)
    else:
        found = np.stack(np.broadcast_arrays(*distribution._checked_log_tails(x)))
    return found if found.ndim == 3 else found[:, None]


def _log_tails_of_angles(own: distributions.VonMises, x: np.ndarray) -> np.ndarray:
    """The distribution's own tails begin opposite its centre, and these at -pi."""
    centred = distributions.VonMises._unchecked(loc=0.0, concentration=own.concentration)
    start, end = ((angle - own.loc + np.pi) % (2 * np.pi) - np.pi for angle in (-np.pi, x))
    (before, after), (below, above) = (np.exp(centred._checked_log_tails(a)) for a in (start, end))
    tails = np.where(end >= start, [below - before, above + before], [below + after, above - after])
    return np.log(tails.clip(1e-300))


def _of_general(inputs: Inputs, model: Any) -> tuple[Any, ...]:
    scope = _general.scope(inputs, model)
    rows = Rowwise(scope)

    def marginals(state: int) -> Iterator[tuple[Any, Distribution]]:
        return ((0.0, own) for whole in rows.distributions(state) for own in marginals_of(whole))

    initial = scope.model._flat()["initial"][scope.spans["point"]]
    return rows.x, rows.lengths, initial, np.exp(rows.log_gates()), marginals


def _of_classic(sequences: Sequences, model: Any) -> tuple[Any, ...]:
    tasks, emission = sequences.arrangement.tasks(), model._flat().emission
    lengths = tasks["n_steps"]
    members = tasks["model"].repeat(lengths)
    x = to_host(sequences.observations).reshape(-1, *sequences.row_shape or (1,))
    x = x[slices.row_numbers(tasks["first_row"], lengths)].T.astype(float)
    if getattr(emission, "missing", None) is not None:
        x[x == emission.missing] = np.nan
    steps = (slices.row_numbers(tasks["step"], lengths) - 1).clip(0) * model._varies
    moves = np.exp(model._log_matrices[members, steps])
    return (
        x,
        lengths,
        model._flat().initial[tasks["model"]],
        moves,
        functools.partial(_classic_marginals, emission, members, x),
    )


def _classic_marginals(
    emission: Any, members: np.ndarray, x: np.ndarray, state: int
) -> Iterator[tuple[Any, Distribution]]:
    if type(emission) is Categorical:
        yield (
            0.0,
            distributions.Categorical._unchecked(
                probabilities=emission.probabilities[members, state]
            ),
        )
    elif type(emission) is Poisson:
        yield from (
            (0.0, distributions.Poisson._unchecked(mean=own))
            for own in emission.rates[members, state].T
        )
    elif type(emission) is Multinomial:
        yield from (
            (0.0, distributions.Binomial._unchecked(n=x.sum(axis=0), p=own))
            for own in emission.probabilities[members, state].T
        )
    else:
        layout = emission._layout
        variances = np.broadcast_to(
            layout.variances(layout.as_matrices(emission.covariances)), emission.means.shape
        )
        log_weights = (
            emission.log_weights[members, state].T if hasattr(emission, "weights") else 0.0
        )
        for means, own in zip(
            emission.means[members, state].T, variances[members, state].T, strict=True
        ):
            yield log_weights, distributions.Normal._unchecked(loc=means, scale=np.sqrt(own))
