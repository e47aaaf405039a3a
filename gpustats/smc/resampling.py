"""Choosing ancestors in proportion to their weights."""

from numpy.typing import DTypeLike

from gpustats._runtime import checks, executor
from gpustats._runtime.arrays import Array, ArrayLike, working_dtype
from gpustats._runtime.device import Device
from gpustats._runtime.philox import Rng, key_from
from gpustats._runtime.pieces import operand
from gpustats._runtime.probabilities import logits_for
from gpustats._runtime.spreading import Work, spread
from gpustats.smc._arguments import as_log_weights, as_method
from gpustats.smc._backend import BACKENDS, Call


@spread(Work({"log_weights": "P"}))
def resample(
    log_weights: ArrayLike,
    *,
    method: str = "systematic",
    rng: Rng = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """Draw P ancestors from P weighted particles.

    The weights are summed in 64-bit fixed point, so a particle of weight zero is never chosen.
    One of normalised weight w is chosen ``P w`` times on average.

    Parameters
    ----------
    log_weights : (..., P) array
        They need no normalising.
    method : "systematic", "stratified", "residual" or "multinomial"
        From the least noisy to the most, as a rule. Systematic counts are ``floor(P w)`` or
        ``ceil(P w)``, and residual ones at least the former.
    rng, dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (..., P) int64 array
        In ascending order for the first two methods.

    Examples
    --------
    >>> resample([0.0, -np.inf, 0.0, -np.inf], rng=0)
    array([0, 0, 2, 2])
    """
    log_weights = as_log_weights(log_weights)
    number = as_method(method, "method")
    dtype, batch = working_dtype(dtype, log_weights), log_weights.shape[:-1]
    with Call(BACKENDS, device, check, log_weights) as call:
        ancestors = executor.map_members(
            call,
            call.backend.resample,
            batch,
            (operand(logits_for(dtype, log_weights), 1, dtype),),
            number,
            key_from(rng),
            scratch_bytes=96 * log_weights.shape[-1] + 256,
            result_bytes=8 * log_weights.shape[-1],
        )
        if call.needs_a_look():
            checks.require_logits(log_weights, "log_weights")
        return call.give(ancestors, batch)
