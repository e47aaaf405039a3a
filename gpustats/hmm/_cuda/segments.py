"""Joining the segments of long sequences."""

import cupy
import numpy as np

from gpustats._runtime.arrays import Array
from gpustats._runtime.launch import WARP_SIZE, ceil_div, next_power_of_two, round_up
from gpustats.hmm._cuda.kernels import DESCEND, MULTIPLY
from gpustats.hmm._records import Borders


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
