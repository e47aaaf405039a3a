"""Leave-one-out predictions: with P = K^-1, point i has the mean y_i - alpha_i / P_ii, and its
observation the variance 1 / P_ii."""

import numpy as np

from gpustats._runtime.arrays import to_host
from gpustats._runtime.members import Extent
from gpustats.gp import _dense
from gpustats.gp._backend import Call
from gpustats.gp._conditioned import Conditioned
from gpustats.gp._data import Queries
from gpustats.gp._plans import require_memory
from gpustats.gp._records import SCALE, Moments


def held_out(call: Call, state: Conditioned, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The function's means and variances, on the host. They and `noise` are flat, like y."""
    y, backend = state.data.y.reshape(-1), call.backend
    mean, variance = np.empty((2, len(y)))
    scales, summary = call.fetch(state.problem.priors)[:, SCALE], call.fetch(state.summary)
    noiseless = state.problem._replace(y=None, point_noise=None)
    for block, alphas in zip(state.blocks, state.alphas, strict=True):
        group, (exists, at) = block.group, state.entries(block)
        n_bytes = (backend.INVERTING_COPIES - 1) * block.factors.nbytes
        require_memory(call, n_bytes, f"Leaving out each of {group.longest:,} points")
        inverses = backend.invert(block.factors).reshape(len(exists), -1)
        precisions = to_host(inverses[:, :: group.size + 1]).astype(float)
        values, jitters = summary[group.tasks["index"]].T
        unit = (1 / scales[group.tasks["prior"]] + 0 * values)[:, None]
        mean[at] = y[at] - (to_host(alphas).mT * (unit / precisions)[..., None])[exists]
        jitter = jitters[:, None] * to_host(backend.training(noiseless, group, None, False)[1])
        observed = ((1 / precisions - jitter) * unit**2)[exists]
        variance[at] = np.maximum(observed[:, None] - noise[at], 0)
    if (dropped := np.isnan(y)).any():
        mean[dropped], variance[dropped] = _at_dropped_points(call, state)
    return mean, variance


def _at_dropped_points(call: Call, state: Conditioned) -> list[np.ndarray]:
    """These were never in, so they are ordinary new points."""
    data = state.data
    dropped = np.isnan(data.y).reshape(len(data.x), -1)
    wanted, (first, counts) = dropped.any(axis=1), data.member_rows()
    before = np.r_[0, wanted.cumsum()]
    extent = Extent.ragged((before[first + counts] - before[first]).reshape(state.batch))
    problem, blocks = state.ask(call, Queries(data.x[wanted], extent, (), ()))
    out = Moments(*(call.xp.ndarray(dropped[wanted].shape, problem.dtype) for _ in range(2)))
    for block in blocks:
        _dense.predict(call, problem, block, state.summary, out)
    return [to_host(array)[dropped[wanted]] for array in out]
