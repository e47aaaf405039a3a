"""Iterations of EM: many in one launch for a small mixture, and else step by step."""

import functools
import math

import cupy
import numpy as np

from gpustats._core.arrays import FLOAT32, FLOAT64
from gpustats._core.device import current_card
from gpustats._core.launch import WARP_SIZE, KernelFile, by_value, ceil_div, round_up, splits_for
from gpustats.mixture._cuda import densities, windows
from gpustats.mixture._layout import Layout
from gpustats.mixture._records import Group, Route, Rows, Rule, State, Statistics

_ITERATE_IN_REGISTERS = KernelFile("mixture/iterate_in_registers.cu")
_UPDATE = KernelFile("mixture/update.cu")
_CONCLUDE = KernelFile("mixture/conclude.cu")

# What iterate_in_registers needs beside a component's parameters, moments and rows.
_SPARE_REGISTERS = 32
_STATIC_SHARED_BYTES = 47 * 1024
# The products between two looks from the host: some tens of milliseconds' worth.
_BURST = 2e11
# Once all members stop, the rest of a burst of separate launches is wasted, so those are short.
_MOST_SEPARATE_ROUNDS = 4
# The kernels index one matrix with 32 bits.
_MOST_CORRELATED_DIMS = 2**15


def fastest(rows: Rows, layout: Layout, scoring: bool) -> Route:
    if not layout.diagonal and layout.n_dims > _MOST_CORRELATED_DIMS:
        raise ValueError(
            f"On a GPU, full and tied covariances take at most {_MOST_CORRELATED_DIMS} columns."
        )
    if rows.x.dtype == FLOAT64:
        return Route.EXACT
    if not scoring and rows.specialise and _register_plan(layout, 4):
        return Route.PLAIN
    split = current_card().tensor_cores and densities.suits_tensor_cores(layout)
    return Route.SPLIT if split else Route.PLAIN


def run_bytes(rows: Rows, layout: Layout, longest: int) -> int:
    return 24 * layout.size + windows.member_bytes(layout, longest)


def advance(rows: Rows, group: Group, layout: Layout, state: State, rule: Rule, most: int) -> None:
    products = len(group.members) * group.longest * 2 * math.prod(layout.sums_shape)
    rounds = min(most, int(_BURST / max(products, 1e8)) + 1)
    real = FLOAT32 if group.route < Route.EXACT else FLOAT64
    fused = rows.specialise and state.assignment is None and group.route != Route.GAPS
    if plan := fused and _register_plan(layout, real.itemsize):
        _iterate_in_registers(rows, group, layout, state, rule, rounds, real, *plan)
        return
    accumulator = windows.Accumulator(rows, group, layout, state, rule.mode)
    for _ in range(min(rounds, _MOST_SEPARATE_ROUNDS)):
        update(accumulator.accumulate(), group, layout, state, rule)


def update(statistics: Statistics, group: Group, layout: Layout, state: State, rule: Rule) -> None:
    count, (n_components, n_dims) = len(group.members), layout[:2]
    proposals = cupy.ndarray((count, layout.size), np.float64)
    reports = cupy.ndarray((count, n_components, 3), np.float64)
    common = group.table, state.parameters, statistics.sums
    structs = by_value(*layout.fields), by_value(*rule)
    entries = n_dims if layout.diagonal else n_dims**2 // 2
    _UPDATE("update")(
        count * n_components,
        min(round_up(entries + 1, WARP_SIZE), 1024),
        *(*common, state.variances, proposals, reports, *structs),
    )
    _CONCLUDE("conclude_pass")(
        count,
        min(round_up(layout.size // 8 + 1, WARP_SIZE), 1024),
        *(*common, proposals, reports, state.history, state.history.shape[1], *structs),
    )


@functools.cache
def _register_plan(layout: Layout, itemsize: int) -> tuple[int, int] | None:
    """Rows per lane and blocks per multiprocessor, if a component fits in a lane's registers."""
    (n_components, width), n_dims = layout.sums_shape, layout.n_dims
    matrix = n_dims if layout.diagonal else n_dims**2
    update_bytes = 8 * n_components * (width + n_dims + 4 + 3 * matrix)
    plans = []
    for rows in (1, 2, 3, 4):
        staged = ceil_div(rows * n_dims, n_components)
        values = 2 * (width - 1) + (1 + rows) * n_dims + staged + rows
        registers = round_up(values * itemsize // 4 + _SPARE_REGISTERS, 8)
        # Each of four schedulers has 512 registers a lane. Past ten warps, more rows pay better.
        resident = min(4 * (512 // registers), 32) // n_components
        shared_bytes = 2 * WARP_SIZE * rows * ((n_dims | 1) + n_components) * itemsize
        if resident and registers <= 256 and shared_bytes + update_bytes <= _STATIC_SHARED_BYTES:
            resident = min(resident, max(16 // n_components, 1))
            plans.append((min(resident * n_components, 10), rows, resident))
    return max(plans)[1:] if plans else None


def _iterate_in_registers(
    rows: Rows,
    group: Group,
    layout: Layout,
    state: State,
    rule: Rule,
    rounds: int,
    real: np.dtype,
    rows_per_lane: int,
    resident: int,
) -> None:
    count, (n_components, n_dims) = len(group.members), layout[:2]
    kernel = _ITERATE_IN_REGISTERS(
        "iterate_in_registers",
        *(rows.x.dtype, real, n_dims, n_components, layout.diagonal, rows.weights is not None),
        *(rows_per_lane, resident),
    )
    threads, tiles = WARP_SIZE * n_components, ceil_div(group.longest, WARP_SIZE * rows_per_lane)
    # Meeting the other blocks costs about as much as eight tiles.
    chunks = splits_for(kernel.resident_blocks(threads), count, tiles // 2 if tiles > 10 else 1)
    size = round_up(math.prod(layout.sums_shape), 2)
    partials = cupy.ndarray((count, chunks, size), np.float64) if chunks > 1 else None
    counters = cupy.zeros((count, 4), np.uint32) if chunks > 1 else None
    kernel(
        count * chunks,
        threads,
        *(rows.x, rows.weights, group.table, state.parameters, state.variances, partials, counters),
        *(
            state.history,
            state.history.shape[1],
            int(layout.pooled),
            chunks,
            rounds,
            by_value(*rule),
        ),
    )
