"""Log densities at given points."""

from numpy.typing import DTypeLike

from gpustats._core.arrays import Array, ArrayLike, as_array, working_dtype
from gpustats._core.call import Call
from gpustats._core.device import Device
from gpustats.normal._arguments import BACKENDS, run


def logpdf(
    z: ArrayLike,
    mean: ArrayLike,
    log_var: ArrayLike,
    *,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The log density of a diagonal Gaussian, summed over the last axis.

    Parameters
    ----------
    z : (..., D) array
        NaN marks a missing entry, which is marginalised. Its dtype is that of the result.
    mean, log_var : (..., D) arrays
        They broadcast against `z`.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (...) array

    Examples
    --------
    >>> print(logpdf([[0.0, 1.0], [0.0, np.nan]], mean=0.0, log_var=0.0).round(4))
    [-2.3379 -0.9189]
    """
    return _score("logpdf", dtype, device, check, z=z, mean=mean, log_var=log_var)


def mixture_logpdf(
    z: ArrayLike,
    mean: ArrayLike,
    log_var: ArrayLike,
    logits: ArrayLike,
    *,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The log density of a mixture of diagonal Gaussians with weights ``softmax(logits)``.

    Parameters
    ----------
    z : (..., D) array
        NaN marks a missing entry, which is marginalised. Its dtype is that of the result.
    mean, log_var : (..., K, D) arrays
    logits : (..., K) array
        Unnormalised; ``-inf`` switches a component off.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (...) array

    Examples
    --------
    >>> print(mixture_logpdf([0.0], [[-1.0], [1.0]], 0.0, logits=[0.0, 0.0]).round(4))
    -1.4189
    """
    given = {"z": z, "mean": mean, "log_var": log_var, "logits": logits}
    return _score("mixture_logpdf", dtype, device, check, **given)


def _score(
    primitive: str, dtype: DTypeLike | None, device: Device, check: bool, **given: ArrayLike
) -> Array:
    arrays = {name: as_array(value, name) for name, value in given.items()}
    result_dtype = working_dtype(dtype, arrays["z"])
    # Rounding a float64 mean would spoil the density of float32 points that lie close to it.
    arithmetic = working_dtype(dtype, arrays["z"], arrays["mean"])
    with Call(BACKENDS, device, check, *arrays.values()) as call:
        (log_density,), batch = run(call, primitive, arrays, arithmetic)
        return call.give(log_density.astype(result_dtype, copy=False), batch)
