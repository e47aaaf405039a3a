"""Launching a compiled model, and the sums of its stationary start."""

import cupy
import numpy as np

from gpustats._runtime.arrays import Array, upload
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import WARP_SIZE, Kernel, KernelFile, Workspace, ceil_div, round_up
from gpustats._runtime.records import by_value
from gpustats._statespace._cuda.source import program_source
from gpustats._statespace.layout import Layout
from gpustats._statespace.program import Program
from gpustats._statespace.records import Inputs, ShockSlots, Total

_ENTRIES = KernelFile("statespace/entries.cu")
_ONE_SHOCK = KernelFile("statespace/one_shock.cu")
_STATIONARY = KernelFile("statespace/stationary.cu")
_THREADS = 128


def kernel_for(program: Program, name: str) -> Kernel:
    return _ENTRIES.followed_by(program_source(program, name == "through_entries"))(
        name, "Compiled"
    )


def fixed_entries(program: Program, points: Array) -> Array:
    layout, count = program.layout, len(points)
    fixed = cupy.zeros((count, layout.n_fixed))
    kernel_for(program, "fixed_entries")(ceil_div(count, _THREADS), _THREADS, points, fixed, count)
    _on_shock("spread_shock", layout, count, fixed)
    _double("stationary", layout, count, fixed)
    return fixed


def varying_entries(
    program: Program, points: Array, covariates: Array, tasks: Array, n_places: int
) -> Array:
    varying, blocks = cupy.zeros((n_places, program.layout.n_varying)), len(tasks) * WARP_SIZE
    kernel_for(program, "varying_entries")(
        ceil_div(blocks, _THREADS), _THREADS, tasks, points, covariates, varying, len(tasks)
    )
    return varying


def through_entries(
    program: Program,
    points: Array,
    covariates: Array,
    inputs: Inputs,
    totals: Array,
    varying_slopes: Array,
) -> Array:
    layout, count = program.layout, len(totals)
    _double("through_stationary", layout, count, inputs.tasks, inputs.fixed, totals)
    _on_shock("through_shock", layout, count, inputs.tasks, inputs.fixed, totals)
    results = cupy.empty((count, Total.END + program.n_parameters))
    kernel_for(program, "through_entries")(
        ceil_div(count * (WARP_SIZE if layout.n_varying else 1), _THREADS),
        _THREADS,
        *(inputs.tasks, points, covariates, totals, varying_slopes, results, count),
    )
    return results


def _on_shock(name: str, layout: Layout, count: int, *arrays: Array) -> None:
    if layout.has_one_shock:
        slots = by_value(ShockSlots, *layout.shock_slots)
        _ONE_SHOCK(name)(ceil_div(count * layout.size, _THREADS), _THREADS, *arrays, count, slots)


def _double(name: str, layout: Layout, count: int, *arrays: Array) -> None:
    if not (n := len(layout.stationary)):
        return
    threads = min(round_up(n * (n + 1) // 2, WARP_SIZE), 256)
    blocks = min(count, current_card().multiprocessors * 1024 // threads)
    space = Workspace.allocate(blocks, 8 * n * (3 * n + 2))
    _STATIONARY(name, space.on_chip)(
        blocks,
        threads,
        *(*arrays, upload(np.array(layout.stationary)), count, layout.n_fixed),
        *(layout.first_stationary, layout.first_initial, layout.size, n, *space),
        shared_bytes=space.shared_bytes,
    )
