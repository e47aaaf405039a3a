"""The sums of runs of rows, wherever the rows are."""

import numpy as np

from gpustats._runtime.arrays import Array, is_on_gpu
from gpustats._runtime.device import cupy
from gpustats._runtime.launch import WARP_SIZE, KernelFile, ceil_div

_TOTALS = cupy and KernelFile("common/totals.cu")


def totals(rows: Array, edges: Array) -> Array:
    """The sums of the float64 rows between each two edges. No run is empty."""
    if not is_on_gpu(rows):
        return np.add.reduceat(rows, edges[:-1])
    count, width = len(edges) - 1, rows.shape[1]
    sums = cupy.ndarray((count, width), np.float64)
    threads = WARP_SIZE * min(ceil_div(len(rows), 4 * WARP_SIZE * max(count, 1)), 32)
    _TOTALS("totals")(count * width, threads, rows, edges, sums, width)
    return sums
