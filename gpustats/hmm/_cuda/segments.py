"""Joining the segments of long sequences."""

import cupy
import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.launch import WARP_SIZE, ceil_div, next_power_of_two, round_up
from gpustats.hmm._cuda.kernels import COMPARE_ROWS, DESCEND, MULTIPLY, THREADS
from gpustats.hmm._records import Borders


def rows_agree(
    found: Array, found_rows: Array, guessed: Array, guessed_rows: Array, tolerance: float
) -> bool:
    count, n, differ = len(found_rows), found.shape[1], cupy.zeros(1, np.int32)
    COMPARE_ROWS("compare_rows", found.dtype)(
        ceil_div(count * n, THREADS),
        THREADS,
        *(found, found_rows, guessed, guessed_rows, count, n, tolerance, differ),
    )
    return not differ.get()[0]


def multiply(rule: int, runs: Array, matrices: Array, scales: Array | None) -> tuple[Array, Array]:
    count, n = len(runs), matrices.shape[1]
    found = cupy.ndarray((count, n, n), np.float64), cupy.ndarray(count, np.float64)
    MULTIPLY("multiply", rule, n)(count, round_up(n * n, WARP_SIZE), runs, matrices, scales, *found)
    return found


def descend(
    rule: int,
    runs: Array,
    matrices: Array,
    scales: Array | None,
    entries: Array | None,
    messages: Array | None,
    totals: Array | None,
    ends: Array | None,
    below: Borders,
) -> None:
    count, n = len(runs), matrices.shape[1]
    arrays = matrices, scales, entries, messages, totals, ends, *below
    blocks = ceil_div(count * next_power_of_two(n), WARP_SIZE)
    DESCEND("descend", rule, n)(blocks, 2 * WARP_SIZE, runs, count, *arrays)
