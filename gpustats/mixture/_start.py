"""Starting points for EM: k-means++ centres, optionally moved by Lloyd's algorithm."""

import numpy as np

from gpustats._core.arrays import Array, to_host
from gpustats._core.pieces import Piece
from gpustats._gaussian import moments
from gpustats.mixture._em import Data, Iteration
from gpustats.mixture._records import EMPTY_COUNT, Components

LLOYD_ROUNDS = {"kmeans": 10, "k-means++": 0}
# With deviations this far below the distances in the data, an E-step is a nearest-centre rule.
_SHARPNESS = 1e-4


def start(
    data: Data, n_components: int, method: str, reg_covar: float, key: np.uint64, restart: int
) -> Iteration:
    """The mixture of the clusters that the centres' nearest rows form."""
    everyone = np.ones(data.n_members, bool)
    with np.errstate(all="ignore"):
        centres, spacing = _seed(data, n_components, key, restart)
        deviation = _SHARPNESS * spacing[:, None, None]
        sharp = _sharp_mixture(data, centres, deviation)
        for _ in range(LLOYD_ROUNDS[method]):
            sums = to_host(data.accumulate(sharp, everyone).sums)
            counts, shifts, _ = moments.unpack(sums[..., 1:], data.n_dims)
            movable = (counts[..., None] > EMPTY_COUNT) & np.isfinite(shifts)
            shifts = np.where(movable, shifts, 0)
            centres = centres + deviation * shifts
            sharp = sharp._replace(means=data.call.put(centres))
            if (abs(shifts) < 1).all():
                break
    return data.iterate(sharp, everyone, reg_covar)


def _seed(
    data: Data, n_components: int, key: np.uint64, restart: int
) -> tuple[np.ndarray, np.ndarray]:
    """k-means++ centres (B, K, D), and a typical distance from a row to its nearest centre (B,).

    Each round is a race: the row with the largest squared distance over an exponential draw wins,
    which happens in proportion to that squared distance however the rows are cut into pieces.
    """
    call = data.call

    def seed_piece(piece: Piece, x: Array) -> tuple[np.ndarray, np.ndarray]:
        distances: dict[int, Array] = {}
        centres: list[np.ndarray] = []
        spacing = np.ones(piece.count)
        for turn in range(n_components + 1):  # The last round only measures the spacing.
            newest = call.put(centres[-1]) if centres else None
            draw = key, restart * (n_components + 1) + turn
            finalists = []
            for first, rows in call.row_pieces(x, piece.count * row_bytes):
                distances[first], found = call.backend.seeding_round(
                    piece, rows, first, newest, distances.get(first), *draw
                )
                finalists.append(to_host(found))
            field = np.concatenate(finalists, axis=1)
            winner = field[np.arange(piece.count), field[..., 0].argmax(axis=1)]
            spacing = np.where(winner[:, 1] > 0, np.sqrt(winner[:, 1]), spacing)
            centres.append(winner[:, 2:])
        return np.stack(centres[:-1], axis=1), spacing

    row_bytes, _ = call.backend.scratch_bytes(1, data.n_dims)
    scratch_bytes = data.n_rows * (row_bytes + 16)
    return call.map(seed_piece, data.batch_shape, (data.rows,), scratch_bytes=scratch_bytes)


def _sharp_mixture(data: Data, centres: np.ndarray, deviation: np.ndarray) -> Components:
    n_members, n_components, n_dims = centres.shape
    covariances = (deviation[..., None] ** 2 * np.eye(n_dims)).repeat(n_components, axis=1)
    log_weights = np.full((n_members, n_components), -np.log(n_components))
    return Components._make(map(data.call.put, Components.build(log_weights, centres, covariances)))
