"""k-means on the device. A few large runs are each split among many blocks."""

from collections.abc import Iterable

import cupy
import numpy as np

from gpustats._fitting.kmeans._reference import MOST_TRIALS
from gpustats._runtime import memory
from gpustats._runtime.arrays import Array, blank
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import WARP_SIZE, KernelFile, ceil_div, next_power_of_two, round_up

_SEED = KernelFile("fitting/seed.cu")
_LLOYD = KernelFile("fitting/lloyd.cu")

_NOTES_BYTES = 32 * MOST_TRIALS  # of the struct in seed.cu
_PANEL = 4  # of lloyd.cu
# One block takes a round with this many in about the time of two launches.
_VALUES_FOR_ONE_BLOCK, _PRODUCTS_FOR_ONE_BLOCK = 2**14, 2**18
_SMALL_TABLE = 2**12  # entries of all the centres. With more, fewer points keep a block busy.


def prepare(dtype: np.dtype) -> None:
    _SEED("seed", dtype), _LLOYD("lloyd", dtype)


def _launches(last_phase: int, splits: int) -> Iterable[tuple[int, int]]:
    """The first and last phase of each. Blocks can wait for one another only between launches."""
    return [(0, last_phase)] if splits == 1 else [(i, i) for i in range(last_phase + 1)]


def seed(
    points: Array, weights: Array, identities: Array, n_clusters: int, n_trials: int, key: np.uint64
) -> tuple[Array, Array]:
    (_, size, n_dims), runs, count = points.shape, identities.shape, identities.size
    lanes = min(next_power_of_two(n_dims // 8), WARP_SIZE)
    splits, threads = min(ceil_div(size * lanes, 512), current_card().multiprocessors // count), 512
    if splits <= 1 or size * n_dims <= _VALUES_FOR_ONE_BLOCK:
        splits, threads = 1, min(round_up(size * lanes, WARP_SIZE), 512 if splits else 128)
    distances = cupy.ndarray((count, size), np.float64)
    notes = cupy.ndarray((count, splits, _NOTES_BYTES), np.uint8)
    found = cupy.ndarray((*runs, n_clusters, n_dims), np.float64), cupy.ndarray(runs, np.float64)
    arguments = (
        *(points, weights, identities, distances, notes, *found, size, n_dims, n_clusters),
        *(runs[1], max(n_trials, 1), int(n_trials == 0), splits, lanes),
    )
    for phases in _launches(2 * n_clusters, splits):
        _SEED("seed", points.dtype)(count * splits, threads, *arguments, *phases, key)
    return found


def lloyd(points: Array, weights: Array, centres: Array, rounds: int) -> tuple[Array, Array]:
    (n_sets, tries, n_clusters, n_dims), n_points = centres.shape, points.shape[1]
    count, width = n_sets * tries, 1 + n_clusters * (1 + n_dims)
    spare, splits = current_card().multiprocessors // count, 1
    if n_points * n_clusters * n_dims > _PRODUCTS_FOR_ONE_BLOCK:
        wanted = ceil_div(n_points, 256 if n_clusters * n_dims <= _SMALL_TABLE else 64)
        splits = memory.how_many(min(spare, wanted), 8 * count * width, 4)
    size = ceil_div(n_points, splits)
    splits = ceil_div(n_points, size)
    threads = 1024 if splits > 1 else min(round_up(size, WARP_SIZE), 1024 if spare else 128)
    potentials = cupy.ndarray((n_sets, tries), np.float64)
    labels = cupy.ndarray((n_sets, tries, n_points), np.int64)
    arguments = (
        *(points, weights, centres, potentials, labels, blank((count, rounds))),
        cupy.ndarray((count, splits, n_dims, size), points.dtype),
        cupy.ndarray((count, n_dims, round_up(n_clusters, _PANEL)), points.dtype),
        cupy.ndarray((count, splits, width), np.float64),
        *(n_points, n_dims, n_clusters, tries, rounds, size, splits),
    )
    for phases in _launches(2 * rounds + 2, splits):
        _LLOYD("lloyd", points.dtype)(count * splits, threads, *arguments, *phases)
    return potentials, labels
