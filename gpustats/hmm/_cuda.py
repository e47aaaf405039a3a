"""The primitives of `hmm` as launches of kernels/hmm/."""

import functools
from typing import Any

import cupy
import numpy as np

from gpustats._core.arrays import Array
from gpustats._core.launch import (
    WARP_SIZE,
    KernelFile,
    Workspace,
    ceil_div,
    next_power_of_two,
    round_up,
    step,
)
from gpustats._core.pieces import Piece
from gpustats.hmm._tables import ScaledTables, WideTables, scaled_tables, wide_tables

_FORWARD_IN_REGISTERS = KernelFile("hmm/forward_in_registers.cu")
_FORWARD_IN_BLOCKS = KernelFile("hmm/forward_in_blocks.cu")
_FORWARD_CAREFULLY = KernelFile("hmm/forward_carefully.cu")

_THREADS = 128
_TRANSITION_REGISTERS = 128  # that a lane can spare for its columns of the matrix
_SEQUENCES_PER_BLOCK = 8  # where they share a model, and so each load of its matrix
_WIDE_BYTES = 16  # sizeof(Wide)


@functools.cache
def _register_plan(n_states: int, itemsize: int) -> tuple[int, int] | None:
    """Lanes per sequence and states per lane, if the transition matrix fits in registers."""
    for lanes in (1, 2, 4, 8, 16, 32):
        own = ceil_div(n_states, lanes)
        if own <= 8 and lanes * own * own * itemsize <= 4 * _TRANSITION_REGISTERS:
            return lanes, own
    return None


def tables(n_states: int, dtype: np.dtype) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    plan = _register_plan(n_states, dtype.itemsize)
    return (scaled_tables, dtype, plan[0] * plan[1] if plan else n_states), (wide_tables, dtype)


def scratch_bytes(n_states: int) -> int:
    return 2 * n_states * _WIDE_BYTES


def log_likelihood(
    piece: Piece,
    fast: ScaledTables,
    careful: WideTables,
    symbols: Array,
    bounds: Array | None = None,
) -> Array:
    _, n_rows, n_states = careful.emission_mantissas.shape
    types = fast.initial.dtype, symbols.dtype
    result = cupy.ndarray(piece.count, np.float64)
    # Every kernel's arguments start alike; see hmm/sequence.cuh.
    sequence_step = step(symbols if bounds is None else bounds)
    sizes = symbols.shape[1], piece.count, n_rows - 1, n_states
    shared = symbols, bounds, sequence_step, *sizes, step(fast.initial), result

    # The fast pass leaves NaN wherever its guard trips, and the careful pass redoes only those.
    plan = _register_plan(n_states, types[0].itemsize)
    if plan:
        kernel = _FORWARD_IN_REGISTERS("forward_in_registers", *types, *plan)
        kernel(ceil_div(piece.count * plan[0], _THREADS), _THREADS, *shared, *fast)
    else:
        together = 1 if step(fast.initial) else _SEQUENCES_PER_BLOCK
        blocks = ceil_div(piece.count, together)
        workspace = Workspace.allocate(blocks, 2 * n_states * together * types[0].itemsize)
        _FORWARD_IN_BLOCKS("forward_in_blocks", *types, together, workspace.on_chip)(
            blocks,
            min(round_up(n_states, WARP_SIZE), 256),
            *(*shared, *fast, *workspace),
            shared_bytes=workspace.shared_bytes,
        )

    team = min(next_power_of_two(n_states), WARP_SIZE) if n_states <= 64 else _THREADS
    blocks = ceil_div(piece.count * team, _THREADS)
    workspace = Workspace.allocate(blocks, _THREADS // team * scratch_bytes(n_states))
    _FORWARD_CAREFULLY("forward_carefully", *types, team, workspace.on_chip)(
        blocks,
        _THREADS,
        *(*shared, *careful, careful.sources.shape[1], *workspace, piece.flag),
        shared_bytes=workspace.shared_bytes,
    )
    return result
