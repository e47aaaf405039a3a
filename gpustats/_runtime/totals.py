"""The sums of runs of rows, wherever the rows are."""

import math

import numpy as np

from gpustats._runtime.arrays import Array, is_on_gpu
from gpustats._runtime.device import cupy
from gpustats._runtime.launch import WARP_SIZE, KernelFile, ceil_div

_TOTALS = cupy and KernelFile("common/totals.cu")
SUM_PARTIALS = cupy and KernelFile("common/sum_partials.cu")


def totals(rows: Array, edges: Array) -> Array:
    """The sums of the float64 rows between each two edges. No run is empty."""
    if not is_on_gpu(rows):
        return np.add.reduceat(rows, edges[:-1])
    count, width = len(edges) - 1, rows.shape[1]
    sums = cupy.ndarray((count, width), np.float64)
    threads = WARP_SIZE * min(ceil_div(len(rows), 4 * WARP_SIZE * max(count, 1)), 32)
    _TOTALS("totals")(count * width, threads, rows, edges, sums, width)
    return sums


def sum_partials(partials: Array) -> Array:
    """The sums along axis 1 of what a kernel's blocks have found, always in the same order."""
    count, n_partials, *shape = partials.shape
    if n_partials == 1:
        return partials.reshape(count, *shape)
    sums, width = cupy.ndarray((count, *shape), np.float64), math.prod(shape)
    blocks, warps = count * ceil_div(width, WARP_SIZE), min(ceil_div(n_partials, 8), 32)
    SUM_PARTIALS("sum_partials")(blocks, warps * WARP_SIZE, partials, sums, n_partials, width)
    return sums
