"""New starts from a fitted mixture: one component is given up, and put to use elsewhere.

EM cannot carry a component across the data, so most of its local maxima have two components where
one would do, and one where two are needed.
"""

from typing import NamedTuple

import numpy as np

from gpustats._fitting import scales
from gpustats._runtime import philox
from gpustats.mixture._layout import Components, ParameterLayout

# Components are twins if their means, in deviations, and their log deviations are this close.
_TWINS = 0.35
_N_KICKS = 4
_SPLIT, _TILTED_SPLIT, _CORE, _SPOT = range(4)
_SWAPS = _SPLIT, _SPOT, _TILTED_SPLIT, _SPOT, _CORE, _SPOT


class _Moves(NamedTuple):
    """One variation for each of some mixtures."""

    mixtures: np.ndarray
    given_up: np.ndarray
    host: np.ndarray
    ways: np.ndarray
    noise: np.ndarray  # (moves, D)
    spots: np.ndarray  # (moves, D)


def swaps(
    layout: ParameterLayout,
    points: np.ndarray,
    spots: np.ndarray,
    identities: np.ndarray,
    key: np.uint64,
) -> np.ndarray:
    """(B, S, size): for each point, as many variations as it has rows in `spots` (B, S, D).

    Components that overlap another are the likeliest to be given up, and wide ones to be split.
    """
    parts, (count, n_swaps), n = layout.split(points), spots.shape[:2], layout.n_components
    uniforms = philox.uniform(
        philox.words_of(key, identities, np.arange(n_swaps), 0, philox.Site.SWAP)
    )
    weights = np.exp(parts.log_weights)
    needed = (weights * _distances(layout, parts).min(axis=2)).argsort(axis=1, kind="stable")
    wide = (-_spreads(layout, parts)).argsort(axis=1, kind="stable")
    bias = max(np.log2(n) - 1, 1)
    given_up = np.take_along_axis(needed, (n * uniforms[..., 0] ** bias).astype(int), 1)
    rank = ((n - 1) * uniforms[..., 1] ** bias).astype(int)
    rank += rank >= np.take_along_axis(wide.argsort(axis=1), given_up, 1)
    ways = np.broadcast_to(np.resize(_SWAPS, n_swaps), (count, n_swaps))
    pairs = given_up, np.take_along_axis(wide, rank, 1)
    noise = _noise(layout, identities, n_swaps, key)
    return _varied(layout, points, *pairs, ways, noise, spots)


def kicks(layout: ParameterLayout, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which points have twins, and for each some ways to part the closest two."""
    distances = _distances(layout, layout.split(points)).reshape(len(points), -1)
    suspects = np.flatnonzero(distances.min(axis=1) < _TWINS**2)
    if not len(suspects):
        return suspects, np.empty((0, _N_KICKS, layout.size))
    shape = len(suspects), _N_KICKS
    closest = np.broadcast_to(distances[suspects].argmin(axis=1)[:, None], shape)
    ways = np.broadcast_to([_SPLIT, _TILTED_SPLIT, _TILTED_SPLIT, _CORE], shape)
    noise = _noise(layout, np.zeros(len(suspects), int), _N_KICKS, np.uint64(0))
    second, first = np.divmod(closest, layout.n_components)
    return suspects, _varied(layout, points[suspects], first, second, ways, noise, noise)


def mended(layout: ParameterLayout, points: np.ndarray, flawed: np.ndarray) -> np.ndarray:
    """Each `flawed` component (B, K) takes half of the heaviest sound one, and moves so little
    from it that the mixture's density hardly changes."""
    points, flawed = points.copy(), flawed & ~flawed.all(axis=1, keepdims=True)
    parts, usual = layout.split(points), _usual(layout, points)
    while len(own := np.flatnonzero(flawed.any(axis=1))):
        given_up = flawed[own].argmax(axis=1)
        host = np.where(flawed[own], -np.inf, parts.log_weights[own]).argmax(axis=1)
        _vary(layout, parts, _splits(layout, own, given_up, host, given_up), usual[own], 0.3)
        flawed[own, given_up] = False
    layout.complete(parts)
    return points


def for_rare_clusters(
    layout: ParameterLayout,
    points: np.ndarray,
    spots: np.ndarray,
    shares: np.ndarray,
    light: np.ndarray,
    most_splits: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Some variations, and which of each point's possible ones (B, S) they are.

    A spare component merges with its nearest. It then takes a share (B,) at a spot (B, D), unless
    that is zero, or else half of one of the widest among the `light` (B, K).
    """
    parts = layout.split(points)
    wide = np.where(light, -_spreads(layout, parts), np.inf).argsort(axis=1, kind="stable")
    hosts = np.c_[parts.log_weights.argmax(axis=1), wide[:, :most_splits]]
    wanted = np.c_[shares > 0, np.take_along_axis(light, hosts[:, 1:], 1)][:, None]
    spare, nearest = _spare(layout, parts)
    at_spot = np.arange(hosts.shape[1]) == 0
    tried = wanted & (spare >= 0)[..., None] & (at_spot | (spare[..., None] != hosts[:, None]))
    each, which, place = tried.nonzero()
    varied, k, at_spot = points[each], spare[each, which], at_spot[place]
    if len(varied):
        own, host = layout.split(varied), hosts[each, place]
        _merge(layout, own, k, nearest[each, k])
        new, old = (np.flatnonzero(at_spot), k[at_spot]), (each[at_spot], host[at_spot])
        share, own.means[new] = shares[each[at_spot]], spots[each[at_spot]]
        own.log_weights[at_spot] += np.log1p(-share[:, None])
        own.log_weights[new] = np.log(share)
        if layout.covariance_type != "tied":
            own.covariances[new] = parts.covariances[old]
        layout.refactor(own, np.s_[:, :])
        if len(split := np.flatnonzero(~at_spot)):
            moves = _splits(layout, split, k[split], host[split], host[split])
            _vary(layout, own, moves, _usual(layout, points)[each[split]], 0.8)
        layout.complete(own)
    return varied, tried.reshape(len(points), -1)


def _spare(layout: ParameterLayout, parts: Components) -> tuple[np.ndarray, np.ndarray]:
    """Two components of each mixture that it may not need, or -1, and every component's nearest.

    The first is the lighter of the closest two. The second is the least by weight times distance,
    in which to be narrower does not count, as a spike on another is most often noise.
    """
    distances, weights = _distances(layout, parts), np.exp(parts.log_weights)
    nearest, each = distances.argmin(axis=2), np.arange(len(weights))
    mutual = np.take_along_axis(nearest, nearest, 1) == np.arange(layout.n_components)
    heavier = mutual & (weights > np.take_along_axis(weights, nearest, 1))
    costs = np.where(heavier, np.inf, distances.min(axis=2))
    logs = _log_deviations(layout, parts)
    narrower = (logs[each[:, None], nearest] - logs).clip(0)
    first, costs = costs.argmin(axis=1), weights * (costs - np.vecdot(narrower, narrower))
    costs[each, first] = np.inf
    return np.c_[first, np.where(costs.min(axis=1) < np.inf, costs.argmin(axis=1), -1)], nearest


def _merge(layout: ParameterLayout, parts: Components, k: np.ndarray, j: np.ndarray) -> None:
    """In each mixture, j gets the moments of j and k together. The factors are left as they are."""
    (logs, means, matrices), each = parts[:3], np.arange(len(k))
    together = np.logaddexp(logs[each, k], logs[each, j])
    share, away = np.exp(logs[each, k] - together), means[each, k] - means[each, j]
    between = (share * (1 - share) * layout.squares(away).T).T
    if layout.covariance_type == "tied":
        matrices[:, 0] += (np.exp(together) * between.T).T
    else:
        matrices[each, j] += (share * (matrices[each, k] - matrices[each, j]).T).T + between
    means[each, j] += share[:, None] * away
    logs[each, j], logs[each, k] = together, -np.inf


def _splits(
    layout: ParameterLayout,
    mixtures: np.ndarray,
    given_up: np.ndarray,
    host: np.ndarray,
    identities: np.ndarray,
) -> _Moves:
    """Each host is halved near its longest axis, by noise that no seed changes."""
    noise = _noise(layout, identities, 1, np.uint64(0))[:, 0]
    return _Moves(mixtures, given_up, host, np.full(len(host), _SPLIT), noise, noise)


def _log_deviations(layout: ParameterLayout, parts: Components) -> np.ndarray:
    return np.log(np.broadcast_to(layout.variances(parts.covariances), parts.means.shape)) / 2


def _spreads(layout: ParameterLayout, parts: Components) -> np.ndarray:
    """(B, K): the logs of each component's weight times its deviations."""
    return parts.log_weights + _log_deviations(layout, parts).sum(axis=2)


def _usual(layout: ParameterLayout, points: np.ndarray) -> np.ndarray:
    """The typical variances (B, D) of each point's components."""
    parts = layout.split(points)
    variances = np.broadcast_to(layout.variances(parts.covariances), parts.means.shape)
    return scales.typical(variances, np.exp(parts.log_weights))


def _distances(layout: ParameterLayout, parts: Components) -> np.ndarray:
    """(B, K, K), squared and in the usual deviations, and infinite from a component to itself."""
    weights = np.exp(parts.log_weights)[:, None]
    logs = _log_deviations(layout, parts)
    usual = weights @ logs
    features = np.concatenate(
        [(parts.means - weights @ parts.means) / np.exp(usual), logs - usual], 2
    )
    sizes = np.vecdot(features, features)
    distances = sizes[:, None] + sizes[..., None] - 2 * features @ features.mT
    return np.where(np.tri(layout.n_components, dtype=bool), distances, distances.mT) + np.diag(
        np.full(layout.n_components, np.inf)
    )


def _noise(
    layout: ParameterLayout, identities: np.ndarray, count: int, key: np.uint64
) -> np.ndarray:
    steps = 1 + np.arange(-(-layout.n_dims // 4))
    words = philox.words_of(key, identities, np.arange(count)[:, None], steps, philox.Site.SWAP)
    return philox.normal(words).reshape(len(identities), count, -1)[..., : layout.n_dims]


def _varied(layout: ParameterLayout, points: np.ndarray, *moves: np.ndarray) -> np.ndarray:
    """(B, S, size), from the fields of `_Moves` after its first, each with the axes (B, S)."""
    count, n_moves = moves[0].shape
    varied, usual = (own.repeat(n_moves, axis=0) for own in (points, _usual(layout, points)))
    parts, flat = layout.split(varied), (own.reshape(-1, *own.shape[2:]) for own in moves)
    _vary(layout, parts, _Moves(np.arange(len(varied)), *flat), usual, 0.8)
    layout.complete(parts)
    return varied.reshape(count, n_moves, layout.size)


def _vary(
    layout: ParameterLayout, parts: Components, moves: _Moves, usual: np.ndarray, reach: float
) -> None:
    """The one given up takes half of the host, or the host's core, or a narrow spot at a row.

    Halves move `reach` deviations from where they were.
    """
    each, k, j, ways, noise, spots = moves
    logs, means, matrices = parts[:3]
    tied = layout.covariance_type == "tied"
    ways = np.where(tied & (ways == _CORE), _TILTED_SPLIT, ways)

    own = each, j * (not tied)
    axis = _axis(layout, parts.factors[own], usual, noise, ways == _SPLIT)
    away, centre = reach * axis * (ways <= _TILTED_SPLIT)[:, None], means[each, j]
    spots = np.where(np.isnan(spots), centre, spots)
    means[each, k] = np.where((ways == _SPOT)[:, None], spots, centre + away)
    means[each, j] = centre - away

    share = np.choose(ways, [0.5, 0.5, 0.5, 0.1])
    together = np.exp(logs[each, k]) + np.exp(logs[each, j])
    logs[each, k], logs[each, j] = np.log(share * together), np.log((1 - share) * together)
    if not tied:
        narrower = matrices[own] - layout.squares(away)
        matrices[own] = narrower
        matrices[each, k] = (np.choose(ways, [1, 1, 1 / 4, 1 / 9]) * narrower.T).T
        layout.refactor(parts, (each[:, None], np.stack([k, j], axis=1)))


def _axis(
    layout: ParameterLayout,
    factors: np.ndarray,
    usual: np.ndarray,
    noise: np.ndarray,
    longest: np.ndarray,
) -> np.ndarray:
    """A step of one deviation at random, or near the `longest` axis beside the usual variances."""

    def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        return matrices * vectors if layout.diagonal else (matrices @ vectors[..., None])[..., 0]

    def unit(vectors: np.ndarray) -> np.ndarray:
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    turned, transposed = unit(noise), factors if layout.diagonal else factors.mT
    for _ in range(4):
        turned = unit(times(transposed, times(factors, turned) / usual))
    return times(factors, np.where(longest[:, None], turned, unit(noise)))
