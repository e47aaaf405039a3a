"""How the items of a piece are dealt out to thread groups. See kernels/normal/items.cuh."""

import functools
from typing import NamedTuple

import numpy as np

from gpustats._reparameterised.records import ITEMS, DrawPiece, Noise, Sizes
from gpustats._runtime.arrays import Array
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import (
    WARP_SIZE,
    Workspace,
    ceil_div,
    next_power_of_two,
    round_up,
)
from gpustats._runtime.records import by_value

BLOCK_SIZE = 128  # kBlockSize
_LONG_ROW = 8192  # A longer row gets a block to itself, as such rows come few at a time.
_LONG_ROW_THREADS = 512
_SMALL_CALL = 2**18  # entries. Below this a thread takes one quad, to finish sooner; else two.
_WIDEST_SWEEP = 5  # More components at a time would spill registers.
_MOST_TURNS = 256  # A thread group sums this many draws in the working precision, at most.
_BUSY_THREADS = 1024  # to a multiprocessor
_FEW_DIMS = 16  # Up to here, four threads share a factor; then a warp does.
_VECTORS = 5  # Correlated::kVectors


class LaunchPlan(NamedTuple):
    blocks: int
    threads: int
    thread_group: int  # its threads
    n_thread_groups: int
    many: bool  # whether a row has more than its first draw
    items: np.ndarray  # the struct

    @property
    def thread_groups_in_block(self) -> int:
        return self.threads // self.thread_group


def plan(
    piece: DrawPiece,
    thread_group: int,
    noise: Noise | None = None,
    sums: bool = False,
    most_parts: int = 2**63,
) -> LaunchPlan:
    """A thread group for each item, or for `sums` just enough of them to fill the card."""
    n_parts = piece.n_draws
    if sums and n_parts > 1:
        filling = ceil_div(busy_threads(), max(piece.n_rows, 1) * thread_group)
        n_parts = min(max(filling, ceil_div(n_parts, _MOST_TURNS)), n_parts, most_parts)
    n_strata = piece.sizes.n_components if noise and noise.stratified else 0
    return _plan(
        (piece.n_rows, piece.n_draws, n_parts, piece.first_row, piece.first_draw),
        n_strata,
        bool(noise and noise.antithetic),
        thread_group,
    )


@functools.lru_cache(maxsize=256)
def _plan(
    extent: tuple[int, ...], n_strata: int, antithetic: bool, thread_group: int
) -> LaunchPlan:
    n_rows, n_draws, n_parts, _, first_draw = extent
    threads, n_thread_groups = max(thread_group, BLOCK_SIZE), n_parts * n_rows
    blocks = ceil_div(n_thread_groups * thread_group, threads)
    spread = (
        max(ceil_div(blocks, max(n_rows * thread_group // threads, 1)), 1) if n_parts > 1 else 1
    )
    many = n_draws != 1 or first_draw > 0 or n_strata > 0
    items = by_value(ITEMS, *extent, n_strata, antithetic, spread)
    return LaunchPlan(round_up(blocks, spread), threads, thread_group, n_thread_groups, many, items)


def busy_threads() -> int:
    return current_card().multiprocessors * _BUSY_THREADS


def row_thread_group(piece: DrawPiece, widest: bool = False) -> int:
    """The threads that share a row of a diagonal Gaussian."""
    n_dims = piece.sizes.n_dims
    if n_dims > _LONG_ROW:
        return _LONG_ROW_THREADS
    per_thread = 4 if widest or piece.n_rows * piece.n_draws * n_dims < _SMALL_CALL else 8
    return min(next_power_of_two(ceil_div(n_dims, per_thread)), WARP_SIZE)


def row_template(piece: DrawPiece, chosen: LaunchPlan) -> tuple[object, ...]:
    """Real, Threads, Packed and Many."""
    return piece.dtype, chosen.thread_group, piece.sizes.n_dims % 4 == 0, chosen.many


def sweep_width(n_components: int) -> int:
    """The fewest sweeps, evenly filled."""
    return ceil_div(n_components, ceil_div(n_components, _WIDEST_SWEEP))


def factor_thread_group(sizes: Sizes) -> int:
    """The threads that share a Cholesky factor."""
    return 4 if sizes.n_dims <= _FEW_DIMS else WARP_SIZE


def factor_workspace(sizes: Sizes, chosen: LaunchPlan) -> tuple[tuple[Array | None, int], int]:
    """The two arguments for the thread groups' vectors, and the shared memory that they take."""
    group_bytes = _vector_bytes(sizes)
    workspace = Workspace.allocate(chosen.blocks, chosen.thread_groups_in_block * group_bytes)
    return (workspace.buffer, group_bytes), workspace.shared_bytes


def _vector_bytes(sizes: Sizes) -> int:
    return 8 * (_VECTORS * sizes.n_dims + sizes.n_components)


def scratch_bytes(primitive: str, sizes: Sizes, n_draws: int) -> int:
    """The temporary memory for each item."""
    if not sizes.full:
        return 8 * sizes.n_components * primitive.endswith("backward")
    thread_groups = BLOCK_SIZE // factor_thread_group(sizes)
    vectors = Workspace.global_bytes(thread_groups * _vector_bytes(sizes)) // thread_groups
    if primitive.startswith(
        "divergence"
    ):  # Each column may get a thread group, with sums of its own.
        return (sizes.n_dims + 1) * (vectors + 8)
    return vectors
