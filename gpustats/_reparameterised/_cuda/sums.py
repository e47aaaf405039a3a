"""Summing gradients over their parts, and over the axes along which a parameter was broadcast."""

import cupy
import numpy as np

from gpustats._reparameterised._cuda.plans import busy_threads
from gpustats._runtime.arrays import FLOAT64, Array
from gpustats._runtime.launch import WARP_SIZE, KernelFile, ceil_div, next_power_of_two

_SUM_AXIS = KernelFile("normal/sum_axis.cu")

_THREADS = 256  # kSumThreads
_TERMS = 32  # A thread is worth having for about this many.


def sum_axis(values: Array, dtype: np.dtype, flag: int | None) -> Array:
    n_outer, length, n_inner = values.shape
    width = min(next_power_of_two(n_inner), WARP_SIZE)
    depth = min(next_power_of_two(ceil_div(length, 8)), _THREADS // width)
    threads = n_outer * ceil_div(n_inner, width) * width * depth
    n_parts = max(min(ceil_div(length, depth * _TERMS), busy_threads() // max(threads, 1)), 1)
    sums = cupy.ndarray((n_outer, n_parts, n_inner), dtype if n_parts == 1 else FLOAT64)
    _SUM_AXIS("sum_axis", values.dtype, sums.dtype)(
        ceil_div(threads * n_parts, _THREADS),
        _THREADS,
        *(values, sums, *values.shape, n_parts, width, depth, flag),
    )
    return sums.reshape(n_outer, n_inner) if n_parts == 1 else sum_axis(sums, dtype, flag)
