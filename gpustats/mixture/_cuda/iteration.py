"""Iterations of EM: many in one launch for a small mixture, and else step by step."""

import functools
import itertools
import math

import cupy
import numpy as np

from gpustats._core.arrays import FLOAT32, FLOAT64, Array, blank
from gpustats._core.launch import WARP_SIZE, KernelFile, by_value, ceil_div, round_up, splits_for
from gpustats.mixture._cuda import densities, windows
from gpustats.mixture._cuda.drawing import SEED, SKETCH
from gpustats.mixture._cuda.survey import SURVEY
from gpustats.mixture._layout import Layout
from gpustats.mixture._records import Group, Route, Rows, Rule, State, Statistics, Unpacked

_ITERATE_IN_REGISTERS = KernelFile("mixture/iterate_in_registers.cu")
_UPDATE = KernelFile("mixture/update.cu")
_UNPACK = KernelFile("mixture/unpack.cu")
_CONCLUDE = KernelFile("mixture/conclude.cu")

# What iterate_in_registers needs beside a component's parameters, moments and rows.
_SPARE_REGISTERS = 32
_STATIC_SHARED_BYTES = 47 * 1024
# The products between two looks from the host: some tens of milliseconds' worth.
_BURST = 3e11
_UPDATE_ROWS = 500  # An M-step costs about as much as these.
# Once all members stop, the rest of a burst of separate launches is wasted, so those are short.
_MOST_SEPARATE_ROUNDS = 4
# Up to this many blocks of iterate_in_registers can go on together for many rounds.
_MOST_MEETING = 32
_MAIL_BYTES = 2**23  # for their sums
# The kernels index one matrix with 32 bits.
_MOST_CORRELATED_DIMS = 2**15


def fastest(rows: Rows, layout: Layout, scoring: bool) -> int:
    if not layout.diagonal and layout.n_dims > _MOST_CORRELATED_DIMS:
        raise ValueError(
            f"On a GPU, full and tied covariances take at most {_MOST_CORRELATED_DIMS} columns."
        )
    if rows.x.dtype == FLOAT64:
        return Route.EXACT
    if not scoring and rows.specialise and _register_plan(layout, 4):
        return Route.PLAIN
    return densities.fastest_for_float32(layout)


def prepare(rows: Rows, drawing: bool) -> None:
    _UNPACK("unpack")
    if drawing:
        SURVEY("survey", rows.x.dtype), SKETCH("sketch", rows.x.dtype), SEED("seed", rows.x.dtype)


def run_bytes(rows: Rows, layout: Layout, longest: int) -> int:
    return 24 * layout.size + windows.member_bytes(layout, longest)


def advance(rows: Rows, group: Group, layout: Layout, state: State, rule: Rule, most: int) -> None:
    products = (
        len(group.members) * (group.longest + _UPDATE_ROWS) * 2 * math.prod(layout.sums_shape)
    )
    rounds = min(most, int(_BURST / max(products, 1e8)) + 1)
    real = FLOAT32 if group.route < Route.EXACT else FLOAT64
    fused = rows.specialise and state.assignment is None and group.route != Route.GAPS
    if plan := fused and _register_plan(layout, real.itemsize):
        _iterate_in_registers(rows, group, layout, state, rule, rounds, real, *plan)
        return
    _UPDATE("update"), _CONCLUDE("conclude_pass")  # to compile beside the E-step's kernels
    accumulator = windows.Accumulator(rows, group, layout, state, rule.mode)
    for _ in range(min(rounds, _MOST_SEPARATE_ROUNDS * (4 if fused and not rule.tol else 1))):
        update(accumulator.accumulate(), group, layout, state, rule)


def update(statistics: Statistics, group: Group, layout: Layout, state: State, rule: Rule) -> None:
    count, (n_components, n_dims) = len(group.members), layout[:2]
    proposals = cupy.ndarray((count, layout.size), np.float64)
    reports = cupy.ndarray((count, n_components, 2), np.float64)
    common = group.table, state.parameters, statistics.sums
    structs = by_value(*layout.fields), by_value(*rule)
    entries = n_dims if layout.diagonal else n_dims**2 // 2
    _UPDATE("update")(
        count * n_components,
        min(round_up(entries + 1, WARP_SIZE), 1024),
        *(*common, state.variances, proposals, reports, *structs, int(statistics.whitened)),
    )
    _CONCLUDE("conclude_pass")(
        count,
        min(round_up(layout.size // 8 + 1, WARP_SIZE), 1024),
        *(*common, proposals, reports, state.history, state.history.shape[1], *structs),
    )


def unpack(
    parameters: Array, layout: Layout, variances: Array | None, reg_covar: float, least_rows: int
) -> Unpacked:
    count, n_components = len(parameters), layout.n_components
    shapes = layout[:1], layout[:1], layout[:2], layout.covariance_shape
    ends = [0, *itertools.accumulate(count * math.prod(shape) for shape in shapes)]
    out = cupy.ndarray(ends[-1], np.float64)
    _UNPACK("unpack")(
        ceil_div(count * n_components, 4),
        4 * WARP_SIZE,
        *(parameters, variances, out, by_value(*layout.fields), count, least_rows, reg_covar),
    )
    found = out.get()
    suspects, log_weights, means, covariances = (
        found[first:last].reshape(count, *shape)
        for (first, last), shape in zip(itertools.pairwise(ends), shapes, strict=True)
    )
    return Unpacked(log_weights, means, covariances, suspects)


@functools.cache
def _register_plan(layout: Layout, itemsize: int) -> tuple[int, int] | None:
    """Rows per lane and blocks per multiprocessor, if a component fits in a lane's registers."""
    (n_components, width), n_dims = layout.sums_shape, layout.n_dims
    kept_bytes = 8 * (n_components * width + width + layout.size)
    if n_dims >= WARP_SIZE:  # The M-step needs a lane for each row, and one more.
        return None
    plans = []
    for rows in (1, 2, 3, 4):
        staged = ceil_div(rows * n_dims, n_components)
        values = 2 * (width - 1) + (1 + rows) * n_dims + staged + rows
        registers = round_up(values * itemsize // 4 + _SPARE_REGISTERS, 8)
        # Each of four schedulers has 512 registers a lane. Past ten warps, more rows pay better.
        resident = min(4 * (512 // registers), 32) // n_components
        tile_bytes = 2 * WARP_SIZE * rows * ((n_dims | 1) + n_components) * itemsize
        shared_bytes = kept_bytes + tile_bytes + n_components * (width + n_dims + 4) * itemsize
        if resident and registers <= 256 and shared_bytes <= _STATIC_SHARED_BYTES:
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
        launches, rounds = min(rounds, 3 * _MOST_SEPARATE_ROUNDS) if rule.tol else rounds, 1
    elif chunks > 1:
        rounds = min(rounds, _MAIL_BYTES // (8 * count * mail_size) + 1)
    arrays = rows.x, rows.weights, group.table, state.parameters, state.variances, state.history
    for _ in range(launches):
        if chunks > 1:
            mail = blank((count, 1 + rounds * mail_size))
        sizes = state.history.shape[1], chunks, rounds
        kernel(count * chunks, threads, *arrays, mail, *sizes, by_value(*rule))
