"""New starts from a fitted model: a state put to other use, or a kick off a saddle.

All take flat batches. `first` is the start of each member's fit, and what is zero there stays so.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpustats._fitting import coordinates
from gpustats._fitting.conjugate import Update
from gpustats._runtime import philox
from gpustats.hmm import _points
from gpustats.hmm.emissions import Mixture
from gpustats.hmm.emissions.base import of_states
from gpustats.hmm.model import Model

_TWINS = 0.05  # in deviations
# A probability below the first is dormant. To see if it would grow, it is raised to the second.
_DORMANT, _PROBE = 1e-7, 1e-12
# For each kick: the share of the probabilities that is spread evenly, and the size of its noise.
_KICKS = np.array([[0.02, 0.05], [0.3, 0.05], [0.02, 0.4], [0.1, 0.8]])
_SPLIT, _FRESH, _EXCHANGE, _SHAKE = range(4)
_WAYS = _SPLIT, _FRESH, _SPLIT, _FRESH, _EXCHANGE, _SHAKE
_OF_GAUSSIANS = 0.75  # of the swaps, if there are mixtures


def moved(old: Model, steps: np.ndarray, update: Update) -> Model:
    """The models at those local coordinates. Any that are left over are ignored."""
    reader = coordinates.Reader(steps)
    fields: dict[str, np.ndarray] = {}
    for name in _chain(old):
        logs = coordinates.moved_log_probabilities(getattr(old, f"log_{name}"), reader)
        fields |= {name: np.exp(logs), f"log_{name}": logs}
    new = old._replace(**fields, emission=old.emission._moved(reader, update))
    return _points.with_parameters(new, old, update.fixed)


def has_twins(model: Model, update: Update) -> np.ndarray:
    """Which members have two states, or two Gaussians, that are nearly alike."""
    if update.fixed.issuperset(model.emission._NAMES):
        return np.zeros(len(model), bool)
    profiles = model.emission._profiles()
    profiles = profiles - profiles.mean(axis=1, keepdims=True)
    sizes = np.vecdot(profiles, profiles)
    distances = sizes[:, None] + sizes[..., None] - 2 * profiles @ profiles.mT
    return (distances < _TWINS**2)[:, np.tri(sizes.shape[1], k=-1, dtype=bool)].any(axis=1)


def revived(model: Model, first: Model, update: Update) -> tuple[Model, np.ndarray]:
    """With the dormant probabilities high enough to be counted, and which members have any."""
    found, dormant = {}, np.zeros(len(model), bool)
    for name, rows, allowed in _tables(model, first, update):
        dormant |= (allowed & (rows < _DORMANT)).any(axis=tuple(range(1, rows.ndim)))
        found[name] = np.maximum(rows, _PROBE * allowed)
    return with_tables(model, found), dormant


def would_grow(before: Model, after: Model) -> np.ndarray:
    """Which members' step of EM raised a dormant probability."""
    grown = np.zeros(len(before), bool)
    for name in _table_names(before):
        old, new = _table(before, name), _table(after, name)
        grown |= ((old < _DORMANT) & (new > 1.02 * old)).any(axis=tuple(range(1, old.ndim)))
    return grown


def kicks(model: Model, first: Model, update: Update) -> np.ndarray:
    """(B, kicks, size): points some way off each model."""
    each = np.arange(len(model)).repeat(len(_KICKS))
    shares, sizes = np.tile(_KICKS, (len(model), 1)).T
    softer = _softened(model[each], first[each], shares, update)
    numbers = np.tile(np.arange(len(_KICKS)), len(model))
    points = shaken(softer, sizes, numbers, np.uint64(0), update)
    return points.reshape(len(model), len(_KICKS), points.shape[1])


def swaps(
    leaders: Model,
    fresh: Model,
    first: Model,
    identities: np.ndarray,
    key: np.uint64,
    update: Update,
    chain_given: bool,
) -> np.ndarray:
    """A point for each of the `leaders`, in which one state has been given up for half of another,
    for one of a `fresh` start, or for another's place in the chain. If the states are mixtures,
    that mostly befalls one Gaussian, whose host may be in any state."""
    n, emission = leaders.n_states, leaders.emission
    uniforms = philox.uniform(philox.words_of(key, identities, 0, 0, philox.Site.SWAP))
    ways = np.take(_WAYS, (len(_WAYS) * uniforms[:, 2]).astype(int))
    order, host = _reordered(n, uniforms, ways)
    if isinstance(emission, Mixture) and emission.n_components > 1:
        within = uniforms[:, 3] < _OF_GAUSSIANS
        own = _reordered(n * emission.n_components, uniforms, ways)[0]
        emission = _regrouped(emission, fresh.emission, own, within)
        order[within], host[within] = np.arange(n), -1
    varied = leaders._replace(emission=regathered(emission, fresh.emission, order))
    if not chain_given:  # The halves of a state each take its transitions, and share its arrivals.
        order = np.where((ways == _SPLIT)[:, None], order, np.arange(n))
        arrivals = of_states(of_states(np.asarray(leaders.transition), order).mT, order).mT
        halves = (order == host[:, None]) & (ways == _SPLIT)[:, None]
        varied = with_tables(varied, {"transition": (arrivals + 1e-9) / (1 + halves[:, None])})
    varied = _softened(varied, first, np.where(ways == _SHAKE, 0.3, 0.05), update)
    varied = _points.with_parameters(varied, leaders, update.fixed)
    return shaken(varied, np.choose(ways, [0.4, 0.1, 0.1, 0.6]), identities, key, update)


def regathered(own: Any, others: Any, order: np.ndarray) -> Any:
    """Emissions whose states are in that order among `own` states, followed by the `others`."""
    return own._by_state(lambda *both: _taken(order, *both), others)


def _reordered(n: int, uniforms: np.ndarray, ways: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which of a leader's n parts, and then of a fresh start's, takes each place; and the host."""
    given_up, offset = (n * uniforms[:, 0]).astype(int), ((n - 1) * uniforms[:, 1]).astype(int)
    host, each = (given_up + 1 + offset) % n, np.arange(len(ways))
    order = np.tile(np.arange(n), (len(each), 1))
    order[each, given_up] = np.choose(ways, [host, n + host, host, given_up])
    order[each, host] = np.where(ways == _EXCHANGE, given_up, host)
    return order, host


def _taken(order: np.ndarray, own: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    return of_states(np.concatenate([own, fresh], axis=1), order)


def _regrouped(own: Mixture, fresh: Any, order: np.ndarray, chosen: np.ndarray) -> Mixture:
    """The `chosen` members with the Gaussians of all their states in that order."""
    order, fields = np.where(chosen[:, None], order, np.arange(order.shape[1])), {}
    for name in ("means",) if own.covariance_type == "tied" else ("means", "covariances"):
        shape = getattr(own, name).shape
        both = (getattr(source, name).reshape(*order.shape, -1) for source in (own, fresh))
        fields[name] = _taken(order, *both).reshape(shape)
    return own._replace(**fields)


def shaken(
    model: Model, sizes: np.ndarray, identities: np.ndarray, key: np.uint64, update: Update
) -> np.ndarray:
    n = model.n_states
    n_words = (n + n * n + model.emission.n_parameters + 2 * n * model.emission._n_entries) // 4 + 1
    words = philox.words_of(key, identities, np.arange(n_words), 1, philox.Site.SWAP)
    noise = sizes[:, None] * philox.normal(words).reshape(len(sizes), 4 * n_words)
    return _points.pack(moved(model, noise.clip(-1.5, 1.5), update))


def _softened(model: Model, first: Model, shares: np.ndarray, update: Update) -> Model:
    """With that share of each row of probabilities spread evenly."""
    found = {}
    for name, rows, allowed in _tables(model, first, update):
        even = allowed / allowed.sum(axis=-1, keepdims=True)
        found[name] = rows + ((even - rows).T * shares).T
    return with_tables(model, found)


def _chain(model: Model) -> tuple[str, ...]:
    return ("initial",) if model._varies else ("initial", "transition")


def _table_names(model: Model) -> tuple[str, ...]:
    """The parameters that are rows of probabilities."""
    own = (name for name in model.emission._NAMES if hasattr(model.emission, f"log_{name}"))
    return *_chain(model), *own


def _table(model: Model, name: str) -> np.ndarray:
    return getattr(model if hasattr(model, name) else model.emission, name)


def _tables(
    model: Model, first: Model, update: Update
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Those that are not fixed: the name, the rows, and which entries may be positive."""
    for name in _table_names(model):
        if name not in update.fixed:
            yield name, _table(model, name), _table(first, f"log_{name}") > -np.inf


def with_tables(model: Model, tables: dict[str, np.ndarray]) -> Model:
    for name, rows in tables.items():
        rows = rows / rows.sum(axis=-1, keepdims=True)
        fields = {name: rows, f"log_{name}": np.log(rows)}
        if hasattr(model, name):
            model = model._replace(**fields)
        else:
            model = model._replace(emission=model.emission._replace(**fields))
    return model
