"""What a model does by itself: its draws, and its long run."""

import math
from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax

from gpustats._latent.rows import Inputs
from gpustats._latent.rowwise import Rowwise, named_in_order
from gpustats._runtime import checks, executor, memory, philox, pieces
from gpustats._runtime.arrays import ArrayLike, Shape
from gpustats._runtime.batch import broadcast_batches
from gpustats._runtime.device import Device
from gpustats._runtime.errors import NumericalError
from gpustats._runtime.philox import Rng, Site
from gpustats.hmm import _general
from gpustats.hmm._backend import BACKENDS, Call
from gpustats.hmm._reference.drawing import walk
from gpustats.hmm.emissions import Multinomial, Precomputed
from gpustats.hmm.general import GeneralModel
from gpustats.hmm.model import Model, TimeVarying, require_model
from gpustats.hmm.results import Simulation

_ROWS_AT_ONCE, _MORE_ON_A_GPU = 2**18, 16


def simulate(
    model: Model | GeneralModel,
    n_steps: int,
    *,
    size: int | Shape = (),
    n_trials: ArrayLike | None = None,
    predictors: ArrayLike | None = None,
    transition_predictors: ArrayLike | None = None,
    trials: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    rng: Rng = None,
    device: Device = None,
) -> Simulation:
    """Sequences drawn from the model, with their states.

    Parameters
    ----------
    model : Model
    n_steps : int
    size : int or tuple of int
        The batch shape of the sequences; it broadcasts with the model's.
    n_trials : int or (..., n_steps) array
        For `Multinomial` emissions, the sum of each row.
    predictors, transition_predictors, trials, offset
        As for `fit`, with `n_steps` rows.
    rng, device
        The common options; see `gpustats`. A `GeneralModel` is drawn on the host.

    Returns
    -------
    observations : (..., n_steps) or (..., n_steps, D) NumPy array
    states : (..., n_steps) NumPy int64 array

    Examples
    --------
    >>> from gpustats.hmm import Poisson
    >>> simulate(Model([1, 0], [[0, 1], [1, 0]], Poisson([2, 9])), 4, rng=0).states
    array([0, 1, 0, 1])
    """
    beside = Inputs(None, None, predictors, transition_predictors, trials, offset)
    if _general.is_needed(beside, model):
        if n_trials is not None:
            raise ValueError("n_trials is for Multinomial emissions; a binomial's are trials.")
        return _draw_general(
            model,
            checks.as_integer(n_steps, "n_steps", 0),
            checks.as_shape(size),
            beside,
            philox.key_from(rng),
        )
    model = require_model(model)
    if isinstance(model.emission, Precomputed):
        raise TypeError("model has Precomputed emissions, which say nothing of how to draw them.")
    if model.failed.any():
        raise NumericalError(f"model has failed{checks.for_members(model.failed)}; index the rest.")
    n_steps, key = checks.as_integer(n_steps, "n_steps", 0), philox.key_from(rng)
    model._require_matrices(n_steps - 1, f"a sequence of {n_steps} steps")
    size = checks.as_shape(size)
    batch = broadcast_batches(size=size, model=model.batch_shape)
    memory.require_host(16 * math.prod(batch) * n_steps, f"A simulation of {n_steps:,} steps")
    trials = _checked_trials(n_trials, model, (*batch, n_steps))

    with Call(BACKENDS, device, False) as call:
        found = _draw(call, model, batch, n_steps, trials, key)
    if model.symbols is not None:
        found = found._replace(observations=model.symbols[found.observations])
    return Simulation._make(array.reshape(batch + array.shape[1:]) for array in found)


def _draw_general(
    given: Any, n_steps: int, size: Shape, beside: Inputs, key: np.uint64
) -> Simulation:
    model = _general.lifted(given)
    batch, n = broadcast_batches(size=size, model=model.batch_shape), model.n_states
    memory.require_host(
        32 * math.prod(batch) * n_steps * (n + model.n_dims), f"A simulation of {n_steps:,} steps"
    )
    rows, batch = Rowwise.to_draw(model, batch, n_steps, named_in_order(beside, given))
    count, own = math.prod(batch), model._broadcast_to(batch)._flat()
    if model.outline.n_gate_predictors is None:
        chain = _general.plain_model(own["initial"], own["transition"], Precomputed())
    else:
        logs = np.roll(rows.log_gates().reshape(count, n_steps, n, n), -1, axis=1)
        varying = TimeVarying._unchecked(matrices=np.exp(logs), log_matrices=logs)
        chain = Model._unchecked(initial=own["initial"], transition=varying, log_transition=logs)
    uniforms = philox.uniform(
        philox.words_of(key, np.arange(count), 0, np.arange(n_steps), Site.STATE)[..., 0]
    )
    states = walk(chain, np.zeros((count, 0), np.int64), 0, uniforms)
    x = rows.draw(states.ravel(), key).reshape(*batch, n_steps, model.n_dims)
    if all(column.kinds[-1].is_discrete for column in model.outline.columns):
        x = x.astype(np.int64)
    if model._takes_symbols:
        x = x[..., 0] if given.symbols is None else given.symbols[x[..., 0]]
    return Simulation(x, states.reshape(*batch, n_steps))


def _checked_trials(n_trials: ArrayLike | None, model: Model, shape: Shape) -> np.ndarray | None:
    if (n_trials is not None) != isinstance(model.emission, Multinomial):
        raise ValueError("n_trials must be given for Multinomial emissions, and only for those.")
    if n_trials is None:
        return None
    trials = checks.finite_parameter(n_trials, "n_trials")
    checks.reject((trials < 0) | (trials % 1 > 0), trials, "n_trials", "it must be a count.")
    if broadcast_batches(n_trials=trials.shape, steps=shape) != shape:
        raise ValueError(f"n_trials has shape {trials.shape}; it must broadcast to {shape}.")
    return np.broadcast_to(trials, shape).reshape(math.prod(shape[:-1]), shape[-1])


def _draw(
    call: Call, model: Model, batch: Shape, n_steps: int, trials: np.ndarray | None, key: np.uint64
) -> Simulation:
    count, most = math.prod(batch), _ROWS_AT_ONCE * (_MORE_ON_A_GPU if call.on_gpu else 1)
    member_values = model.n_states * (model.n_states + model.emission._n_entries)
    member_values *= bool(model.batch_shape) or not call.on_gpu
    most = max(most // (1 + model.emission._n_entries // 32), 1)
    found: list[np.ndarray] = []
    for members in pieces.spans(count, most // (n_steps + member_values // 8 + 1)):
        own = (
            model._broadcast_to(batch)[np.unravel_index(np.r_[members], batch)]
            if model.batch_shape
            else model[None]
        )
        for steps in pieces.spans(n_steps, most):
            before = found[1][members, steps.start - 1] if steps.start else None
            own_trials = None if trials is None else trials[members, steps]
            parts = call.backend.draw(own, members, steps, before, own_trials, key)
            found = found or [np.empty((count, n_steps, *a.shape[2:]), a.dtype) for a in parts]
            for whole, part in zip(found, parts, strict=True):
                executor.store(whole, (members, steps), part)
    return Simulation._make(found)


def stationary_distribution(model: Model | GeneralModel) -> np.ndarray:
    """The share of time that the chain spends in each state, in the long run.

    If the chain can be trapped in more than one set of states, each has the probability that the
    chain, started from `model.initial`, ends up there. Nothing is subtracted, so the result keeps
    its digits however slowly the chain mixes.

    Parameters
    ----------
    model : Model
        With transitions that do not vary.

    Returns
    -------
    (..., S) NumPy array

    Examples
    --------
    >>> from gpustats.hmm import Precomputed
    >>> stationary_distribution(Model([1, 0], [[0.9, 0.1], [0.3, 0.7]], Precomputed()))
    array([0.75, 0.25])
    """
    if isinstance(model, GeneralModel):
        if model.outline.n_gate_predictors is not None:
            raise ValueError(
                "model has Logistic transitions. For fixed predictors z, use those of "
                "model.transition.at(z)."
            )
        model = _general.plain_model(model.initial, model.transition, Precomputed())
    require_model(model)
    if model._varies:
        raise ValueError("model has TimeVarying transitions, and so no stationary distribution.")
    n = model.n_states
    logs, initial = model._log_matrices[:, 0].copy(), model.log_initial.reshape(-1, n).copy()
    # State reduction (Grassmann, Taksar and Heyman), in logs. A state that cannot reach those
    # that remain is the root of a trap, and stays.
    is_root = np.zeros(initial.shape, bool)
    leaving = np.empty(initial.shape)
    with np.errstate(all="ignore"):
        for k in range(n):
            onward = np.where(is_root | (np.arange(n) > k), logs[:, k], -np.inf)
            leaving[:, k] = logsumexp(onward, axis=1)
            is_root[:, k] = leaving[:, k] == -np.inf
            onward -= np.where(is_root[:, k], 0, leaving[:, k])[:, None]
            later = logs[:, k + 1 :]
            np.logaddexp(later, later[..., k, None] + onward[:, None], out=later)
            initial = np.logaddexp(initial, initial[:, k, None] + onward)
        return _expand(logs, leaving, is_root, initial).reshape(model.initial.shape)


def _expand(
    logs: np.ndarray, leaving: np.ndarray, is_root: np.ndarray, initial: np.ndarray
) -> np.ndarray:
    """Each state's weight beside its trap's root, in the reverse order of their removal."""
    weights, traps = np.full(initial.shape, -np.inf), np.zeros(initial.shape, int)
    member = np.arange(len(initial))
    for k in reversed(range(initial.shape[1])):
        arriving = weights + logs[..., k]
        weights[:, k] = np.where(is_root[:, k], 0, logsumexp(arriving, axis=1) - leaving[:, k])
        traps[:, k] = np.where(is_root[:, k], k, traps[member, arriving.argmax(axis=1)])
    totals = np.full(initial.shape, -np.inf)
    np.logaddexp.at(totals, (member[:, None], traps), weights)
    scales = np.take_along_axis(initial - totals, traps, axis=1)
    return softmax(np.where(weights == -np.inf, weights, weights + scales), axis=1)
