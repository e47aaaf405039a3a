"""The statistics of starts, from windows of the rows."""

import cupy
import numpy as np

from gpustats._runtime.arrays import FLOAT64, Array
from gpustats._runtime.launch import WARP_SIZE, KernelFile, round_up
from gpustats._runtime.records import by_value
from gpustats.hmm._records import WindowPlan, Windows

_START = KernelFile("hmm/start.cu")

_MOST_THREADS = 256


def prepare_starts() -> None:
    _START("describe_windows"), _START("sum_windows")


def describe_windows(rows: Array, starts: Array, plan: WindowPlan, key: np.uint64) -> Windows:
    shape = len(starts), plan.n_windows
    found = Windows(
        cupy.ndarray((*shape, plan.width), np.int64),
        cupy.ndarray((len(starts), 3, plan.n_dims), FLOAT64),
        cupy.ndarray((*shape, plan.n_features), FLOAT64),
        cupy.ndarray(shape, FLOAT64),
    )
    threads = min(round_up(plan.n_windows, WARP_SIZE), _MOST_THREADS)
    _START("describe_windows")(
        len(starts), threads, rows, starts, *found, by_value(WindowPlan, *plan), key
    )
    return found


def sum_windows(
    rows: Array,
    times: Array | None,
    starts: Array,
    windows: Windows,
    labels: Array | None,
    plan: WindowPlan,
    key: np.uint64,
) -> Array:
    shape = windows.seen.shape
    labels = cupy.ndarray(shape, np.int64) if labels is None else labels
    sums = cupy.ndarray((len(starts), plan.n_classes, plan.n_entries), FLOAT64)
    _START("sum_windows")(
        len(starts),
        min(round_up(max(plan.n_entries, plan.n_windows // 8), WARP_SIZE), _MOST_THREADS),
        *(rows, times, starts, *windows, labels, cupy.ndarray(shape, FLOAT64), sums),
        *(by_value(WindowPlan, *plan), key),
    )
    return sums
