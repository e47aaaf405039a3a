"""Draws, each with its log density."""

from typing import NamedTuple

from numpy.typing import DTypeLike

from gpustats._core.arrays import Array, ArrayLike, as_array, working_dtype
from gpustats._core.call import Call
from gpustats._core.device import Device
from gpustats._core.philox import Rng, key_from
from gpustats.normal._arguments import BACKENDS, run


class Sample(NamedTuple):
    z: Array
    log_q: Array


class MixtureSample(NamedTuple):
    z: Array
    log_q: Array
    component: Array


def sample(
    mean: ArrayLike,
    log_var: ArrayLike,
    *,
    rng: Rng = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Sample:
    """Draw ``z = mean + exp(log_var / 2) * eps`` with standard normal ``eps``.

    Parameters
    ----------
    mean, log_var : (..., D) arrays
        They broadcast against each other. The dtype of `mean` sets the precision.
    rng, dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    z : (..., D) array
    log_q : (...) array
        The log density of the exact draw, before `z` was rounded.

    Examples
    --------
    >>> z, log_q = sample(np.zeros((1000, 3)), log_var=-2.0, rng=0)
    >>> z.shape, log_q.shape
    ((1000, 3), (1000,))
    """
    mean, log_var = as_array(mean, "mean"), as_array(log_var, "log_var")
    arrays = {"mean": mean, "log_var": log_var}
    with Call(BACKENDS, device, check, mean, log_var) as call:
        (log_q, z), batch = run(call, "sample", arrays, working_dtype(dtype, mean), key_from(rng))
        return Sample(call.give(z, batch), call.give(log_q, batch))


def sample_mixture(
    mean: ArrayLike,
    log_var: ArrayLike,
    logits: ArrayLike,
    *,
    rng: Rng = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> MixtureSample:
    """For each row, choose a component by ``softmax(logits)`` and draw from it.

    Parameters
    ----------
    mean, log_var : (..., K, D) arrays
        They broadcast against each other. The dtype of `mean` sets the precision.
    logits : (..., K) array
        Unnormalised. A component whose logit is ``-inf`` is never drawn.
    rng, dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    z : (..., D) array
    log_q : (...) array
        The log density of the exact draw under the whole mixture.
    component : (...) int64 array

    Examples
    --------
    >>> mean = np.broadcast_to([[-5.0], [5.0]], (4, 2, 1))
    >>> sample_mixture(mean, 0.0, logits=[-np.inf, 0.0], rng=0).component
    array([1, 1, 1, 1])
    """
    mean, log_var = as_array(mean, "mean"), as_array(log_var, "log_var")
    logits = as_array(logits, "logits")
    arrays = {"mean": mean, "log_var": log_var, "logits": logits}
    with Call(BACKENDS, device, check, mean, log_var, logits) as call:
        dtype = working_dtype(dtype, mean)
        (log_q, z, component), batch = run(call, "sample_mixture", arrays, dtype, key_from(rng))
        give = call.give
        return MixtureSample(give(z, batch), give(log_q, batch), give(component, batch))
