"""k-means in NumPy. A run is one try on one set, and its arrays start with those two axes."""

import numpy as np

from gpustats._runtime import philox, pieces

MOST_TRIALS = 8  # candidates for each seed
# Squared distances within this ratio tie, so that rounding does not choose.
TIE = 1 + 1e-9
TOLERANCE = 1e-4  # A run ends once a round takes less than this share off its potential.


def first_least(potentials: np.ndarray) -> np.ndarray:
    """In each row, the earliest of those that tie with the least."""
    return (potentials <= TIE * potentials.min(axis=1, keepdims=True)).argmax(axis=1)


def prepare(dtype: np.dtype) -> None:
    """There is nothing to compile."""


def seed(
    points: np.ndarray,
    weights: np.ndarray,
    identities: np.ndarray,
    n_clusters: int,
    n_trials: int,
    key: np.uint64,
) -> tuple[np.ndarray, np.ndarray]:
    """Centres by greedy k-means++, or distinct points if there are no trials to compare, and their
    potentials. `identities` is (sets, tries). See kernels/fitting/seed.cu."""
    runs, numbers = np.arange(identities.size), np.arange(points.shape[1])[:, None]
    points, weights = (a.astype(float).repeat(identities.shape[1], 0) for a in (points, weights))
    nearest, centres = np.full(weights.shape, np.inf), []
    for turn in range(n_clusters):
        trials = max(n_trials, 1) if turn else 1
        steps = 2 * turn + np.arange(-(-trials // 4))
        words = philox.words_of(key, identities, numbers, steps, philox.Site.SEEDING)
        draws = philox.exponential(words.reshape(*weights.shape, -1)[..., :trials])
        rates = np.where(weights > 0, weights * (nearest if n_trials and turn else nearest > 0), -1)
        candidates = points[runs[:, None], (rates[..., None] / draws).argmax(axis=1)]
        each = candidates.swapaxes(0, 1)[:, :, None]
        distances = np.stack([np.minimum(nearest, _distances(points, c)) for c in each], axis=1)
        potentials = np.vecdot(distances, weights[:, None])
        best = first_least(potentials)
        centres.append(candidates[runs, best])
        nearest = distances[runs, best]
    found = np.stack(centres, axis=1).reshape(*identities.shape, n_clusters, -1)
    return found, potentials[runs, best].reshape(identities.shape)


def lloyd(
    points: np.ndarray, weights: np.ndarray, centres: np.ndarray, rounds: int
) -> tuple[np.ndarray, np.ndarray]:
    """Moves the centres in place, and returns their potentials and the points' labels."""
    (count, tries, n_clusters, n_dims), n_points = centres.shape, points.shape[1]
    centres = centres.reshape(count * tries, n_clusters, n_dims)
    potentials = np.full(len(centres), np.inf)
    labels = np.empty((len(centres), n_points), np.int64)
    run_bytes = 8 * n_points * (3 * n_clusters + 4 * n_dims)
    for span in pieces.spans(len(centres), pieces.CPU_PIECE_BYTES // run_bytes):
        runs = np.arange(span.start, span.stop)
        x, weight = points[runs // tries].astype(float), weights[runs // tries]
        for n_done in range(rounds + 1):
            own = labels[runs] = _nearest(x, centres[runs])
            potential = np.vecdot(weight, _distances(x, centres[runs[:, None], own]))
            moves = (potential > 0) & (potentials[runs] - potential > TOLERANCE * potential)
            potentials[runs] = potential
            if n_done == rounds or not moves.any():
                break
            if not moves.all():
                runs, x, weight, own = (array[moves] for array in (runs, x, weight, own))
            shares = shares_of(own, weight, n_clusters)
            totals = shares.sum(axis=2, keepdims=True)
            means = shares @ x / np.where(totals > 0, totals, 1)
            centres[runs] = np.where(totals > 0, means, centres[runs])
    return potentials.reshape(count, tries), labels.reshape(count, tries, n_points)


def shares_of(labels: np.ndarray, weights: np.ndarray, n_clusters: int) -> np.ndarray:
    """Each point's weight for each cluster, (B, K, N)."""
    return (labels[:, None] == np.arange(n_clusters)[:, None]) * weights[:, None]


def _distances(points: np.ndarray, others: np.ndarray) -> np.ndarray:
    differences = points - others
    return np.einsum("bnd,bnd->bn", differences, differences)


def _nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """The first of those that tie. Squares are expanded about a centre, where they cancel least."""
    points, centres = points - centres[:, :1], centres - centres[:, :1]
    table = -2 * centres @ points.mT
    table += np.vecdot(centres, centres)[..., None]
    least = table.min(axis=1)
    margin = (TIE - 1) * (least + np.einsum("bnd,bnd->bn", points, points)).clip(0)
    return (table <= (least + margin)[:, None]).argmax(axis=1)
