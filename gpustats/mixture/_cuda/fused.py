"""Many iterations in one launch, for small mixtures."""

import functools
import math

import numpy as np

from gpustats._runtime.arrays import blank
from gpustats._runtime.launch import WARP_SIZE, KernelFile, ceil_div, round_up, splits_for
from gpustats._runtime.records import by_value
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import Group, IterationRule, Rows, State

_ITERATE_IN_REGISTERS = KernelFile("mixture/iterate_in_registers.cu")

# What iterate_in_registers needs beside a component's parameters, moments and rows.
_SPARE_REGISTERS = 32
_STATIC_SHARED_BYTES = 47 * 1024
# Up to this many of its blocks can go on together for many rounds.
_MOST_MEETING = 32
_MAIL_BYTES = 2**23  # for their sums
# More blocks need a launch a round. Those that follow convergence are wasted.
_MOST_LAUNCHES = 12


@functools.cache
def register_plan(layout: ParameterLayout, itemsize: int) -> tuple[int, int] | None:
    """Rows per lane and blocks per multiprocessor, if a component fits in a lane's registers."""
    (n_components, width), n_dims = layout.sums_shape, layout.n_dims
    kept_bytes = 8 * (n_components * width + width + layout.size)
    if n_dims >= WARP_SIZE:  # The M-step needs a lane for each row, and one more.
        return None
    run = math.gcd(n_dims, 16 // itemsize)
    plans, stride = [], (n_dims // run | 1) * run  # as in Staging
    for rows in (1, 2, 3, 4):
        staged = ceil_div(rows * n_dims, n_components)
        values = 2 * (width - 1) + (1 + rows) * n_dims + staged + rows
        registers = round_up(values * itemsize // 4 + _SPARE_REGISTERS, 8)
        # Each of four schedulers has 512 registers a lane. Past ten warps, more rows pay better.
        resident = min(4 * (512 // registers), 32) // n_components
        tile_bytes = 2 * WARP_SIZE * rows * (stride + 2 * n_components) * itemsize
        shared_bytes = kept_bytes + tile_bytes + n_components * (width + n_dims + 4) * itemsize
        if resident and registers <= 256 and shared_bytes <= _STATIC_SHARED_BYTES:
            resident = min(resident, max(16 // n_components, 1))
            plans.append((min(resident * n_components, 10), rows, resident))
    return max(plans)[1:] if plans else None


def iterate_in_registers(
    rows: Rows,
    group: Group,
    layout: ParameterLayout,
    state: State,
    rule: IterationRule,
    rounds: int,
    real: np.dtype,
    rows_per_lane: int,
    resident: int,
) -> None:
    count = len(group.members)
    kernel = _ITERATE_IN_REGISTERS(
        "iterate_in_registers",
        *(rows.x.dtype, real, *layout.fields, rows.weights is not None, rows_per_lane, resident),
    )
    threads = WARP_SIZE * layout.n_components
    tiles = ceil_div(group.longest, WARP_SIZE * rows_per_lane)
    # In the time of a tile's work, meeting other blocks costs about 8, and a launch about 16.
    most = (
        1
        if tiles <= 10
        else min(ceil_div(tiles, 2), _MOST_MEETING)
        if tiles <= 16 * _MOST_MEETING
        else tiles // 2
    )
    chunks = splits_for(kernel.resident_blocks(threads), count, most) if most > 1 else 1
    chunks = ceil_div(tiles, ceil_div(tiles, chunks))
    launches, mail, mail_size = 1, None, chunks * round_up(math.prod(layout.sums_shape), 2)
    if chunks > _MOST_MEETING:
        launches, rounds = min(rounds, _MOST_LAUNCHES) if rule.tol else rounds, 1
    elif chunks > 1:
        rounds = min(rounds, _MAIL_BYTES // (8 * count * mail_size) + 1)
    arrays = rows.x, rows.weights, group.table, state.parameters, state.variances, state.history
    for _ in range(launches):
        if chunks > 1:
            mail = blank((count, 1 + rounds * mail_size))
        sizes = state.history.shape[1], chunks, rounds
        kernel(count * chunks, threads, *arrays, mail, *sizes, by_value(IterationRule, *rule))
