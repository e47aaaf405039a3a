"""k-means in NumPy."""

import numpy as np

TRIALS = 4  # candidates for each seed
ROUNDS = 10
# Squared distances this close are equal, so that rounding does not choose among repeated points.
TIE = 1e-10


def cluster(
    points: np.ndarray, weights: np.ndarray, uniforms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Greedy k-means++, then Lloyd's rounds. Returns the centres (B, K, D) and labels (B, N)."""
    lengths = np.vecdot(points, points)[:, None]

    def distances(centres: np.ndarray) -> np.ndarray:
        squared = lengths + np.vecdot(centres, centres)[..., None] - 2 * centres @ points.mT
        return np.multiply(squared, squared > TIE, out=squared)

    member, margin = np.arange(len(points)), TIE * weights.sum(axis=1, keepdims=True)
    seeds: list[np.ndarray] = []
    nearest = np.full(weights.shape, np.inf)
    for own in uniforms.swapaxes(0, 1):
        cumulative = (weights * nearest if seeds else weights).cumsum(axis=1)[:, None]
        drawn = (cumulative < own[..., None] * cumulative[..., -1:]).sum(axis=2)
        candidates = points[member[:, None], drawn if seeds else drawn[:, :1]]
        outcomes = np.minimum(distances(candidates), nearest[:, None])
        best = _first_least(np.vecdot(outcomes, weights[:, None])[..., None], margin)[:, 0]
        seeds.append(candidates[member, best])
        nearest = outcomes[member, best]

    centres, labels = np.stack(seeds, axis=1), np.full(weights.shape, -1)
    for _ in range(ROUNDS):
        before, labels = labels, _first_least(distances(centres), TIE)
        if (before == labels).all():
            break
        shares = shares_of(labels, weights, len(seeds))
        totals = shares.sum(axis=2, keepdims=True)
        centres = np.where(totals > 0, shares @ points / np.where(totals > 0, totals, 1), centres)
    return centres, labels


def shares_of(labels: np.ndarray, weights: np.ndarray, n_clusters: int) -> np.ndarray:
    """Each point's weight for each cluster, (B, K, N)."""
    return (labels[:, None] == np.arange(n_clusters)[:, None]) * weights[:, None]


def _first_least(values: np.ndarray, margin: np.ndarray | float) -> np.ndarray:
    """The argmin of (B, K, N) over K. A later value wins only if it is less by the margin."""
    least, places = values[:, 0], np.zeros(values[:, 0].shape, np.int64)
    for place in range(1, values.shape[1]):
        places[values[:, place] < least - margin] = place
        least = np.minimum(least, values[:, place])
    return places
