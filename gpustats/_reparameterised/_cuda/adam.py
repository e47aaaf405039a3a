"""One step of Adam on the ELBO."""

import cupy

from gpustats._reparameterised.records import Ascent, Report
from gpustats._runtime.arrays import FLOAT64, Array
from gpustats._runtime.launch import WARP_SIZE, KernelFile, round_up

_ADAM = KernelFile("normal/adam.cu")

_MOST_THREADS = 256


def ascend(
    state: Ascent,
    controls: Array,
    step: int,
    negligible: float,
    log_p: Array,
    log_q: Array,
    by_mean: Array,
    by_scale: Array,
) -> Array:
    count, n_components, n_dims = state.mean.shape
    report = cupy.ndarray((count, Report.REPORTED), FLOAT64)
    threads = min(round_up(n_components * state.memory.shape[3], WARP_SIZE), _MOST_THREADS)
    _ADAM("adam", log_q.dtype)(
        *(count, threads, *state, controls, log_p, log_q, by_mean, by_scale, report),
        *(len(log_q), n_components, n_dims, int(state.scale.ndim == 4), step, negligible),
    )
    return report
