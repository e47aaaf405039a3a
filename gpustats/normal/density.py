"""Log densities at given points, and their backward passes."""

from numpy.typing import DTypeLike

from gpustats._reparameterised._backend import BACKENDS, Call
from gpustats._reparameterised.arguments import Arrays, converted, gaussian, mixture
from gpustats._reparameterised.layout import work_of, work_of_backward
from gpustats._reparameterised.passes import run
from gpustats._runtime.arrays import Array, ArrayLike, working_dtype
from gpustats._runtime.device import Device
from gpustats._runtime.spreading import spread
from gpustats.normal.results import Gradients


@spread(work_of)
def logpdf(
    z: ArrayLike,
    mean: ArrayLike,
    log_var: ArrayLike | None = None,
    *,
    cholesky: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The log density of a Gaussian.

    Parameters
    ----------
    z : (..., D) array
        Its dtype is that of the result. With `log_var`, NaN marks a missing entry, which is
        marginalised.
    mean, log_var : (..., D) arrays
        They broadcast against `z`.
    cholesky : (..., D, D) array
        In place of `log_var`: the lower triangular factor of a full covariance.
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
    arrays = converted(z=z) | gaussian(mean, log_var, cholesky)
    return _score("logpdf", arrays, dtype, device, check)["log_q"]


@spread(work_of)
def mixture_logpdf(
    z: ArrayLike,
    mean: ArrayLike,
    log_var: ArrayLike | None = None,
    logits: ArrayLike | None = None,
    *,
    cholesky: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The log density of a mixture of Gaussians with weights ``softmax(logits)``.

    Parameters
    ----------
    z : (..., D) array
        As in `logpdf`.
    mean, log_var : (..., K, D) arrays
    logits : (..., K) array
        Required, and unnormalised; ``-inf`` switches a component off.
    cholesky : (..., K, D, D) array
        In place of `log_var`.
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
    arrays = converted(z=z) | mixture(mean, log_var, cholesky, logits)
    return _score("logpdf", arrays, dtype, device, check)["log_q"]


@spread(work_of_backward)
def logpdf_backward(
    grad: ArrayLike,
    z: ArrayLike,
    mean: ArrayLike,
    log_var: ArrayLike | None = None,
    *,
    cholesky: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Gradients:
    """A loss's gradients for the arguments of `logpdf`, from that for its result.

    Parameters
    ----------
    grad : (...) array
        It broadcasts to the result's shape, so 1 gives the gradients of the total.
    z, mean, log_var, cholesky, dtype, device, check
        As in `logpdf`. A missing entry of `z` has a gradient of zero.

    Returns
    -------
    Gradients
        With `z`, `mean`, and `log_var` or `cholesky`.

    Examples
    --------
    >>> gradients = logpdf_backward(1, [[1.0], [3.0]], mean=0.0, log_var=0.0)
    >>> print(gradients.z[:, 0], gradients.mean, gradients.log_var)
    [-1. -3.] 4.0 4.0
    """
    arrays = converted(grad=grad, z=z) | gaussian(mean, log_var, cholesky)
    return Gradients(**_score("logpdf_backward", arrays, dtype, device, check))


@spread(work_of_backward)
def mixture_logpdf_backward(
    grad: ArrayLike,
    z: ArrayLike,
    mean: ArrayLike,
    log_var: ArrayLike | None = None,
    logits: ArrayLike | None = None,
    *,
    cholesky: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Gradients:
    """A loss's gradients for the arguments of `mixture_logpdf`.

    Parameters
    ----------
    grad : (...) array
        The loss's gradient for the log density.
    z, mean, log_var, logits, cholesky, dtype, device, check
        As for `mixture_logpdf`.

    Returns
    -------
    Gradients
        With `z`, `mean`, `log_var` or `cholesky`, and `logits`.

    Examples
    --------
    >>> print(mixture_logpdf_backward(1, [9.0], [[-9.0], [9.0]], 0.0, [0.0, 0.0]).logits)
    [-0.5  0.5]
    """
    arrays = converted(grad=grad, z=z) | mixture(mean, log_var, cholesky, logits)
    return Gradients(**_score("logpdf_backward", arrays, dtype, device, check))


def _score(
    primitive: str, arrays: Arrays, dtype: DTypeLike | None, device: Device, check: bool
) -> Arrays:
    # Rounding a float64 mean would spoil the density of float32 points that lie close to it.
    arithmetic = working_dtype(dtype, arrays["z"], arrays["mean"])
    with Call(BACKENDS, device, check, *arrays.values()) as call:
        results = run(call, primitive, arrays, arithmetic)
        if "log_q" in results:
            rounded = working_dtype(dtype, arrays["z"])
            results["log_q"] = results["log_q"].astype(rounded, copy=False)
        return results
