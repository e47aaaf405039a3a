"""k-means for many small sets of standardised points at once, on the host."""

import numpy as np

TRIALS = 4  # candidates for each seed
_ROUNDS = 10


def cluster(
    points: np.ndarray, weights: np.ndarray, uniforms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Greedy k-means++, then Lloyd's rounds.

    From points (B, N, D), weights (B, N) and uniforms (B, K, TRIALS), it gives the centres
    (B, K, D) and each point's weight for each (B, K, N).
    """
    lengths = np.vecdot(points, points)[:, None]

    def distances(centres: np.ndarray) -> np.ndarray:
        squared = lengths + np.vecdot(centres, centres)[..., None] - 2 * centres @ points.mT
        return np.maximum(squared, 0, out=squared)

    member = np.arange(len(points))
    seeds: list[np.ndarray] = []
    nearest = np.full(weights.shape, np.inf)
    for own in uniforms.swapaxes(0, 1):
        cumulative = (weights * nearest if seeds else weights).cumsum(axis=1)[:, None]
        drawn = (cumulative < own[..., None] * cumulative[..., -1:]).sum(axis=2)
        candidates = points[member[:, None], drawn if seeds else drawn[:, :1]]
        outcomes = np.minimum(distances(candidates), nearest[:, None])
        best = np.vecdot(outcomes, weights[:, None]).argmin(axis=1)
        seeds.append(candidates[member, best])
        nearest = outcomes[member, best]

    centres, labels = np.stack(seeds, axis=1), None
    for _ in range(_ROUNDS):
        before, labels = labels, distances(centres).argmin(axis=1)
        shares = (labels[:, None] == np.arange(len(seeds))[:, None]) * weights[:, None]
        if before is not None and (before == labels).all():
            break
        totals = shares.sum(axis=2, keepdims=True)
        centres = np.where(totals > 0, shares @ points / np.where(totals > 0, totals, 1), centres)
    return centres, shares
