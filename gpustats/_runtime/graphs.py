"""Long runs of short launches, which the card replays faster than Python can make them."""

import math
from collections.abc import Callable

import numpy as np

from gpustats._runtime.arrays import Array, upload
from gpustats._runtime.device import cupy
from gpustats._runtime.launch import WARP_SIZE, KernelFile

_COUNT_ON = cupy and KernelFile("common/count_on.cu")

_LEAST_STEPS, _MOST_PAIRS = 64, 32


def repeat(step: Callable[[Array | None, int], None], start: int, stop: int) -> None:
    """Calls `step(origin, i)` for the steps of that range.

    Its kernels must add `*origin` to `i`, unless that is null. It may only launch kernels that have
    run before, and its launches may depend on `i` in no other way than by whether it is odd.
    """
    if stop - start >= _LEAST_STEPS:
        # Recording a step costs the host about four times what a replay costs the card.
        n_recorded = 2 * min(math.isqrt(stop - start) // 4, _MOST_PAIRS)
        n_replays = (stop - start) // n_recorded
        origin, count_on = upload(np.zeros(1, np.int64)), _COUNT_ON("count_on")
        count_on(1, WARP_SIZE, origin, 0)  # It must be loaded before the recording.
        with cupy.cuda.Stream(non_blocking=True) as recorder:
            recorder.begin_capture()
            try:
                for i in range(start, start + n_recorded):
                    step(origin, i)
                count_on(1, WARP_SIZE, origin, n_recorded)
            finally:
                graph = recorder.end_capture()
        for _ in range(n_replays):
            graph.launch()
        start += n_replays * n_recorded
    for i in range(start, stop):
        step(None, i)
