"""Iterations of EM: many in one launch for a small mixture, and else step by step."""

import math

import cupy
import numpy as np

from gpustats._runtime.arrays import FLOAT32, FLOAT64, Array
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import WARP_SIZE, KernelFile, ceil_div, round_up
from gpustats._runtime.records import by_value
from gpustats._runtime.totals import SUM_PARTIALS
from gpustats.mixture._cuda import densities, fused, windows
from gpustats.mixture._cuda.drawing import SKETCH
from gpustats.mixture._cuda.survey import SURVEY
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import (
    LAYOUT,
    Group,
    IterationRule,
    PrecisionPath,
    Rows,
    State,
    Statistics,
)

_UPDATE = KernelFile("mixture/update.cu")
_UNPACK = KernelFile("mixture/unpack.cu")
_CONCLUDE = KernelFile("mixture/conclude.cu")
_ACCELERATE = KernelFile("mixture/accelerate.cu")

# The products between two looks from the host: some tens of milliseconds' worth on an H100.
_BURST = 3e11
_MOST_ROUNDS = 3000  # However small, a round takes some microseconds.
_UPDATE_ROWS = 500  # An M-step costs about as much as these.
# Once all members stop, the rest of a burst of separate launches is wasted, so those are short.
_MOST_SEPARATE_ROUNDS, _MOST_ACCELERATED_ROUNDS = 4, 8
_MOST_STEADY_ROUNDS = 16  # if they are unlikely to stop early
# The kernels index one matrix with 32 bits.
_MOST_CORRELATED_DIMS = 2**15


def fastest(rows: Rows, layout: ParameterLayout, scoring: bool) -> int:
    if not layout.diagonal and layout.n_dims > _MOST_CORRELATED_DIMS:
        raise ValueError(
            f"On a GPU, full and tied covariances take at most {_MOST_CORRELATED_DIMS} columns."
        )
    if rows.x.dtype == FLOAT64:
        return PrecisionPath.EXACT
    if not scoring and rows.specialise and fused.register_plan(layout, 4):
        return PrecisionPath.PLAIN
    return densities.fastest_for_float32(layout)


def prepare(rows: Rows, drawing: bool, accelerating: bool) -> None:
    _UNPACK("unpack")
    if accelerating:
        _ACCELERATE("accelerate")
    if drawing:
        SURVEY("survey", rows.x.dtype), SKETCH("sketch", rows.x.dtype), SUM_PARTIALS("sum_partials")


def run_bytes(rows: Rows, layout: ParameterLayout, longest: int) -> int:
    return 24 * layout.size + windows.member_bytes(layout, longest)


def advance(
    rows: Rows, group: Group, layout: ParameterLayout, state: State, rule: IterationRule, most: int
) -> None:
    products = (
        len(group.members) * (group.longest + _UPDATE_ROWS) * 2 * math.prod(layout.sums_shape)
    )
    real = FLOAT32 if group.path < PrecisionPath.EXACT else FLOAT64
    rounds = min(most, _MOST_ROUNDS, current_card().scaled(_BURST, real) // products + 1)
    usual = state.assignment is None and group.path != PrecisionPath.GAPS
    if state.climbs is not None:
        rounds = min(rounds, _MOST_ACCELERATED_ROUNDS)
    if plan := usual and rows.specialise and fused.register_plan(layout, real.itemsize):
        for at_once in [rounds] if state.climbs is None else [1] * rounds:
            fused.iterate_in_registers(rows, group, layout, state, rule, at_once, real, *plan)
            _accelerate(group, layout, state, rule)
        return
    _UPDATE("update"), _CONCLUDE("conclude_pass")  # to compile beside the E-step's kernels
    accumulator = windows.Accumulator(rows, group, layout, state, rule.mode)
    goes_on = usual and (not rule.tol or rule.max_iter < _MOST_STEADY_ROUNDS)
    for _ in range(min(rounds, _MOST_STEADY_ROUNDS if goes_on else _MOST_SEPARATE_ROUNDS)):
        update(accumulator.accumulate(), group, layout, state, rule)


def update(
    statistics: Statistics, group: Group, layout: ParameterLayout, state: State, rule: IterationRule
) -> None:
    count, (n_components, n_dims) = len(group.members), layout[:2]
    proposals = cupy.ndarray((count, layout.size), np.float64)
    reports = cupy.ndarray((count, n_components, 2), np.float64)
    common = group.table, state.parameters, statistics.sums
    structs = by_value(LAYOUT, *layout.fields), by_value(IterationRule, *rule)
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
    _accelerate(group, layout, state, rule)


def _accelerate(group: Group, layout: ParameterLayout, state: State, rule: IterationRule) -> None:
    if state.climbs is not None:
        _ACCELERATE("accelerate")(
            len(group.members),
            min(round_up(layout.n_coordinates, WARP_SIZE), 512),
            *(group.table, state.parameters, state.variances, state.history, *state.climbs),
            *(state.history.shape[1], layout.n_coordinates),
            *(by_value(LAYOUT, *layout.fields), by_value(IterationRule, *rule)),
        )


def unpack(
    parameters: Array,
    layout: ParameterLayout,
    variances: Array | None,
    reg_covar: float,
    least_rows: int,
) -> Array:
    count, n_components = len(parameters), layout.n_components
    out = cupy.ndarray(count * layout.unpacked_size, np.float64)
    _UNPACK("unpack")(
        ceil_div(count * n_components, 4),
        4 * WARP_SIZE,
        *(
            parameters,
            variances,
            out,
            by_value(LAYOUT, *layout.fields),
            count,
            least_rows,
            reg_covar,
        ),
    )
    return out
