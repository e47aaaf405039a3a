"""The primitives of `mixture` as launches of kernels/mixture/."""

import functools

import cupy
import numpy as np

from gpustats._core.arrays import Array
from gpustats._core.device import current_card
from gpustats._core.launch import (
    PLAIN_SHARED_BYTES,
    WARP_SIZE,
    KernelFile,
    Workspace,
    ceil_div,
    round_up,
    step,
)
from gpustats._core.pieces import Piece
from gpustats._gaussian.moments import n_moments
from gpustats.mixture._records import EMPTY_COUNT, Components, Scores, Statistics

_ACCUMULATE_IN_REGISTERS = KernelFile("mixture/accumulate_in_registers.cu")
_ACCUMULATE_IN_TILES = KernelFile("mixture/accumulate_in_tiles.cu")
_SCORE = KernelFile("mixture/score.cu")
_UPDATE = KernelFile("mixture/update.cu")
_SEEDING_ROUND = KernelFile("gaussian/seeding_round.cu")
_TABULATE = KernelFile("gaussian/tabulate.cu")
_SUM_PARTIALS = KernelFile("common/sum_partials.cu")

# The constants of gaussian/tile.cuh.
_TILE_THREADS, _TILE_ROWS, _PANEL = 128, 256, 8
# A lane adds at most this many rows in the working precision before its sums go to float64.
_ROWS_PER_LANE = 1024
# What accumulate_in_registers needs beside a component's parameters, moments and rows.
_SPARE_REGISTERS = 32
# The blocks of one launch share this much memory for their partial sums and workspaces.
_BLOCKS_BYTES = 2**29


def scratch_bytes(n_components: int, n_dims: int) -> tuple[int, int]:
    per_block = 16 * n_components * (n_dims + _PANEL) ** 2
    return 1, per_block + Workspace.global_bytes(_accumulation_tile_bytes(n_dims, 8))


def score(piece: Piece, x: Array, components: Components, wanted: str) -> Scores:
    n_rows, n_dims = x.shape[1:]
    n_components, shape = components.means.shape[1], (piece.count, n_rows)
    scores = Scores(
        cupy.ndarray(shape, x.dtype),
        cupy.ndarray(shape, np.int64) if wanted == "labels" else None,
        cupy.ndarray((*shape, n_components), x.dtype) if wanted == "responsibilities" else None,
    )
    tile_bytes = _TILE_ROWS * n_dims * x.dtype.itemsize
    most = min(ceil_div(n_rows, _TILE_ROWS), _affordable(piece, Workspace.global_bytes(tile_bytes)))
    blocks = min(most, ceil_div(32 * current_card().multiprocessors, max(piece.count, 1)))
    workspace = Workspace.allocate(piece.count * blocks, tile_bytes)
    _SCORE("score", x.dtype, workspace.on_chip)(
        piece.count * blocks,
        _TILE_THREADS,
        *(x, step(x), _tables(components, x.dtype)),
        *(components.means, components.whiteners, components.offsets, step(components.means)),
        *(*scores, n_rows, n_dims, n_components, blocks, *workspace, piece.flag),
        shared_bytes=workspace.shared_bytes,
    )
    return scores


def accumulate(piece: Piece, x: Array, components: Components, active: Array | None) -> Statistics:
    n_components, n_dims = components.means.shape[1:]
    plan = _register_plan(n_components, n_dims, x.dtype.itemsize)
    if plan:
        partials = _accumulate_in_registers(piece, x, components, active, *plan)
    else:
        partials = _accumulate_in_tiles(piece, x, components, active)
    count, blocks, *shape = partials.shape
    if blocks == 1:
        return Statistics(partials.reshape(count, *shape))
    sums, width = cupy.ndarray((count, *shape), np.float64), shape[0] * shape[1]
    _SUM_PARTIALS("sum_partials")(
        count * ceil_div(width, WARP_SIZE), 1024, partials, sums, blocks, width
    )
    return Statistics(sums)


@functools.cache
def _register_plan(n_components: int, n_dims: int, itemsize: int) -> tuple[int, int] | None:
    """Rows per lane and blocks per multiprocessor, if a component fits in a lane's registers."""
    plans = []
    for rows in (1, 2, 3, 4):
        staged = ceil_div(rows * n_dims, n_components)
        values = 2 * n_moments(n_dims) + (1 + rows) * n_dims + staged + rows
        registers = round_up(values * itemsize // 4 + _SPARE_REGISTERS, 8)
        # Each of four schedulers has 512 registers a lane. Past ten warps, more rows pay better.
        resident = min(4 * (512 // registers), 32) // n_components
        shared_bytes = 2 * WARP_SIZE * rows * ((n_dims | 1) + n_components) * itemsize
        if resident and registers <= 256 and shared_bytes <= PLAIN_SHARED_BYTES:
            resident = min(resident, max(16 // n_components, 1))
            plans.append((min(resident * n_components, 10), rows, resident))
    return max(plans)[1:] if plans else None


def _accumulate_in_registers(
    piece: Piece, x: Array, components: Components, active: Array | None, rows: int, resident: int
) -> Array:
    n_components, n_dims = components.means.shape[1:]
    n_rows, threads = x.shape[1], WARP_SIZE * n_components
    kernel = _ACCUMULATE_IN_REGISTERS(
        "accumulate_in_registers", x.dtype, n_dims, n_components, rows, resident
    )
    # Whole waves of blocks, each with enough rows to pay for its final reduction.
    wave = max(kernel.resident_blocks(threads) // max(piece.count, 1), 1)
    blocks = round_up(ceil_div(n_rows, WARP_SIZE * _ROWS_PER_LANE), wave)
    blocks = min(blocks, ceil_div(n_rows, 4 * WARP_SIZE * rows))
    partials = cupy.ndarray((piece.count, blocks, n_components, 1 + n_moments(n_dims)), np.float64)
    parameters = components.means, components.whiteners, components.offsets
    kernel(piece.count * blocks, threads, x, step(x), *parameters, active, partials, n_rows, blocks)
    return partials


def _accumulate_in_tiles(
    piece: Piece, x: Array, components: Components, active: Array | None
) -> Array:
    n_components, n_dims = components.means.shape[1:]
    n_rows, width = x.shape[1], 1 + n_moments(n_dims)
    tile_bytes = _accumulation_tile_bytes(n_dims, x.dtype.itemsize)
    block_bytes = 8 * n_components * width + Workspace.global_bytes(tile_bytes)
    most = min(ceil_div(n_rows, _TILE_ROWS), _affordable(piece, block_bytes))
    blocks = min(most, ceil_div(12 * current_card().multiprocessors, max(piece.count, 1)))
    workspace = Workspace.allocate(piece.count * blocks, tile_bytes)
    partials = cupy.ndarray((piece.count, blocks, n_components, width), np.float64)
    _ACCUMULATE_IN_TILES("accumulate_in_tiles", x.dtype, workspace.on_chip)(
        piece.count * blocks,
        _TILE_THREADS,
        *(x, step(x), _tables(components, x.dtype), components.offsets, active, partials),
        *(n_rows, n_dims, n_components, blocks, *workspace),
        shared_bytes=workspace.shared_bytes,
    )
    return partials


def _accumulation_tile_bytes(n_dims: int, itemsize: int) -> int:
    return _TILE_ROWS * (2 * n_dims + 2) * itemsize


def _affordable(piece: Piece, block_bytes: int) -> int:
    """The most blocks for each member, if each takes `block_bytes` of global memory."""
    return max(_BLOCKS_BYTES // max(piece.count * block_bytes, 1), 1)


def _tables(components: Components, dtype: np.dtype) -> Array:
    count, n_components, n_dims = components.means.shape
    tables = cupy.ndarray((count, n_components, n_dims + 2, round_up(n_dims, _PANEL)), dtype)
    _TABULATE("tabulate", dtype)(
        count * n_components, 128, components.means, components.whiteners, tables, n_dims
    )
    return tables


def update(
    statistics: Statistics, old: Components, active: Array | None, reg_covar: float
) -> tuple[Components, Array]:
    count, n_components, n_dims = old.means.shape
    new = Components._make([cupy.ndarray(array.shape, np.float64) for array in old])
    report = cupy.ndarray((count, n_components, 2), np.float64)
    _UPDATE("update")(
        count * n_components,
        min(round_up(n_dims**2, WARP_SIZE), 256),
        *(statistics.sums, active, *old[:-1], *new, report),
        *(n_dims, n_components, reg_covar, EMPTY_COUNT),
    )
    return new, report


def seeding_round(
    piece: Piece,
    x: Array,
    first_row: int,
    newest: Array | None,
    distances: Array | None,
    key: np.uint64,
    turn: int,
) -> tuple[Array, Array]:
    n_rows, n_dims = x.shape[1:]
    blocks = ceil_div(8 * current_card().multiprocessors, max(piece.count, 1))
    blocks = min(blocks, ceil_div(n_rows, 1024))
    if distances is None:
        distances = cupy.ndarray((piece.count, n_rows), np.float64)
    finalists = cupy.ndarray((piece.count, blocks, 2 + n_dims), np.float64)
    _SEEDING_ROUND("seeding_round", x.dtype)(
        piece.count * blocks,
        256,
        *(x, step(x), newest, distances, finalists, n_rows, n_dims, blocks),
        *(piece.first, first_row, turn, key),
    )
    return distances, finalists
