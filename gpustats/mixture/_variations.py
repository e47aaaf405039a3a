"""New starts from a fitted mixture: one component is given up, and put to use elsewhere.

EM cannot carry a component across the data, so most of its local maxima have two components where
one would do, and one where two are needed.
"""

import numpy as np

from gpustats._fitting import scales
from gpustats._runtime import philox
from gpustats.mixture._layout import Components, ParameterLayout

# Components are twins if their means, in deviations, and their log deviations are this close.
_TWINS = 0.35
_N_KICKS = 4
_SPLIT, _TILTED_SPLIT, _CORE, _SPOT = range(4)
_SWAPS = _SPLIT, _SPOT, _TILTED_SPLIT, _SPOT, _CORE, _SPOT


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
    widths = np.log(np.broadcast_to(layout.variances(parts.covariances), parts.means.shape))
    wide = (-parts.log_weights - widths.sum(axis=2) / 2).argsort(axis=1, kind="stable")
    bias = max(np.log2(n) - 1, 1)
    given_up = np.take_along_axis(needed, (n * uniforms[..., 0] ** bias).astype(int), 1)
    rank = ((n - 1) * uniforms[..., 1] ** bias).astype(int)
    rank += rank >= np.take_along_axis(wide.argsort(axis=1), given_up, 1)
    ways = np.broadcast_to(np.resize(_SWAPS, n_swaps), (count, n_swaps))
    pairs = given_up, np.take_along_axis(wide, rank, 1)
    noise = _noise(layout, identities, n_swaps, key)
    return _varied(layout, points, _usual(layout, points), *pairs, ways, noise, spots)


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
    own = points[suspects]
    return suspects, _varied(layout, own, _usual(layout, own), first, second, ways, noise, noise)


def mended(layout: ParameterLayout, points: np.ndarray, flawed: np.ndarray) -> np.ndarray:
    """Each `flawed` component (B, K) takes half of the heaviest sound one, and moves so little
    from it that the mixture's density hardly changes."""
    points, flawed = points.copy(), flawed & ~flawed.all(axis=1, keepdims=True)
    usual = _usual(layout, points)
    while len(own := np.flatnonzero(flawed.any(axis=1))):
        given_up = flawed[own].argmax(axis=1)
        host = np.where(flawed[own], -np.inf, layout.split(points[own]).log_weights).argmax(axis=1)
        noise = _noise(layout, given_up, 1, np.uint64(0))
        ways = np.full((len(own), 1), _SPLIT)
        points[own] = _varied(
            layout, points[own], usual[own], given_up, host, ways, noise, noise, 0.3
        )[:, 0]
        flawed[own, given_up] = False
    return points


def _usual(layout: ParameterLayout, points: np.ndarray) -> np.ndarray:
    """The typical variances (B, D) of each point's components."""
    parts = layout.split(points)
    variances = np.broadcast_to(layout.variances(parts.covariances), parts.means.shape)
    return scales.typical(variances, np.exp(parts.log_weights))


def _distances(layout: ParameterLayout, parts: Components) -> np.ndarray:
    """(B, K, K), squared and in the usual deviations, and infinite from a component to itself."""
    weights = np.exp(parts.log_weights)[:, None]
    logs = np.log(np.broadcast_to(layout.variances(parts.covariances), parts.means.shape)) / 2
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


def _varied(
    layout: ParameterLayout,
    points: np.ndarray,
    usual: np.ndarray,
    given_up: np.ndarray,
    host: np.ndarray,
    ways: np.ndarray,
    noise: np.ndarray,
    spots: np.ndarray,
    reach: float = 0.8,
) -> np.ndarray:
    """The one given up takes half of the host, or the host's core, or a narrow spot at a row.

    Halves move `reach` deviations from where they were.
    """
    shape = (*ways.shape, layout.size)
    k, j, ways = given_up.ravel(), host.ravel(), ways.ravel()
    points, usual = points.repeat(shape[1], axis=0), usual.repeat(shape[1], axis=0)
    parts, each = layout.split(points), np.arange(len(k))
    weights, means, matrices = np.exp(parts.log_weights), parts.means, parts.covariances
    tied = layout.covariance_type == "tied"
    ways = np.where(tied & (ways == _CORE), _TILTED_SPLIT, ways)

    own = each, j * (not tied)
    axis = _axis(layout, parts.factors[own], usual, noise.reshape(len(k), -1), ways == _SPLIT)
    away, centre = reach * axis * (ways <= _TILTED_SPLIT)[:, None], means[each, j]
    spots = np.where(np.isnan(spots).reshape(centre.shape), centre, spots.reshape(centre.shape))
    means[each, k] = np.where((ways == _SPOT)[:, None], spots, centre + away)
    means[each, j] = centre - away

    share = np.choose(ways, [0.5, 0.5, 0.5, 0.1])
    together = weights[each, k] + weights[each, j]
    weights[each, k], weights[each, j] = share * together, (1 - share) * together
    if not tied:
        narrower = matrices[own] - (away**2 if layout.diagonal else away[:, None] * away[..., None])
        matrices[own] = narrower
        matrices[each, k] = (np.choose(ways, [1, 1, 1 / 4, 1 / 9]) * narrower.T).T
    parts.log_weights[...] = np.log(weights)
    layout.repack(points, np.stack([k, j], axis=1))
    return points.reshape(shape)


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
