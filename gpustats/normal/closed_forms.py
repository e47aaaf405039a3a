"""A Gaussian's entropy and its KL divergence from another, with their backward passes."""

from numpy.typing import DTypeLike

from gpustats._reparameterised._backend import BACKENDS, Call
from gpustats._reparameterised.arguments import Arrays, converted, gaussian, scale_of
from gpustats._reparameterised.layout import work_of, work_of_backward
from gpustats._reparameterised.passes import run
from gpustats._runtime.arrays import Array, ArrayLike, working_dtype
from gpustats._runtime.device import Device
from gpustats._runtime.spreading import spread
from gpustats.normal.results import Gradients


@spread(work_of)
def entropy(
    log_var: ArrayLike | None = None,
    *,
    cholesky: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """The entropy of a Gaussian, in nats.

    Parameters
    ----------
    log_var : (..., D) array
    cholesky : (..., D, D) array
        In place of `log_var`: the lower triangular factor of a full covariance.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (...) array

    Examples
    --------
    >>> print(entropy([0.0, 0.0]).round(4))
    2.8379
    """
    return _evaluate("entropy", scale_of(log_var, cholesky), dtype, device, check)["value"]


@spread(work_of_backward)
def entropy_backward(
    grad: ArrayLike,
    log_var: ArrayLike | None = None,
    *,
    cholesky: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Gradients:
    """A loss's gradient for the argument of `entropy`.

    Parameters
    ----------
    grad : (...) array
        The loss's gradient for the entropy.
    log_var, cholesky, dtype, device, check
        As for `entropy`.

    Returns
    -------
    Gradients
        With `log_var` or `cholesky`, in its shape.

    Examples
    --------
    >>> print(entropy_backward(1, cholesky=[[2.0, 0.0], [1.0, 4.0]]).cholesky)
    [[0.5  0.  ]
     [0.   0.25]]
    """
    arrays = scale_of(log_var, cholesky) | converted(grad=grad)
    return Gradients(**_evaluate("entropy_backward", arrays, dtype, device, check))


@spread(work_of)
def kl_divergence(
    mean: ArrayLike,
    log_var: ArrayLike | None = None,
    prior_mean: ArrayLike | None = None,
    prior_log_var: ArrayLike | None = None,
    *,
    cholesky: ArrayLike | None = None,
    prior_cholesky: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Array:
    """KL(q || prior) between two Gaussians, in nats.

    Parameters
    ----------
    mean, log_var : (..., D) arrays
        Those of q. The dtype of `mean` sets the precision.
    prior_mean, prior_log_var : (..., D) arrays, optional
        Zero by default, which is the standard normal. All the arguments broadcast.
    cholesky, prior_cholesky : (..., D, D) arrays
        Either may stand in place of its `log_var`.
    dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    (...) array

    Examples
    --------
    >>> print(kl_divergence([[0.0, 0.0], [3.0, 4.0]], log_var=0.0))
    [ 0.  12.5]
    """
    arrays = gaussian(mean, log_var, cholesky) | _prior(prior_mean, prior_log_var, prior_cholesky)
    return _evaluate("divergence", arrays, dtype, device, check)["value"]


@spread(work_of_backward)
def kl_divergence_backward(
    grad: ArrayLike,
    mean: ArrayLike,
    log_var: ArrayLike | None = None,
    prior_mean: ArrayLike | None = None,
    prior_log_var: ArrayLike | None = None,
    *,
    cholesky: ArrayLike | None = None,
    prior_cholesky: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Gradients:
    """A loss's gradients for the arguments of `kl_divergence`.

    Parameters
    ----------
    grad : (...) array
        The loss's gradient for the divergence.
    mean, log_var, prior_mean, prior_log_var, cholesky, prior_cholesky, dtype, device, check
        As for `kl_divergence`.

    Returns
    -------
    Gradients
        One for each array that was given, in its shape.

    Examples
    --------
    >>> print(kl_divergence_backward(1, [3.0, 4.0], log_var=0.0).mean)
    [3. 4.]
    """
    arrays = gaussian(mean, log_var, cholesky) | _prior(prior_mean, prior_log_var, prior_cholesky)
    arrays |= converted(grad=grad)
    return Gradients(**_evaluate("divergence_backward", arrays, dtype, device, check))


def _prior(mean: ArrayLike | None, log_var: ArrayLike | None, cholesky: ArrayLike | None) -> Arrays:
    arrays = {} if mean is None else converted(prior_mean=mean)
    if log_var is not None or cholesky is not None:
        arrays |= scale_of(log_var, cholesky, "prior_")
    return arrays


def _evaluate(
    primitive: str, arrays: Arrays, dtype: DTypeLike | None, device: Device, check: bool
) -> Arrays:
    """The first of the arrays sets the precision of the results."""
    first = next(iter(arrays.values()))
    # Rounding a float64 mean of the prior would spoil its distance from a float32 one near it.
    arithmetic = working_dtype(dtype, first, arrays.get("prior_mean", first))
    with Call(BACKENDS, device, check, *arrays.values()) as call:
        results = run(call, primitive, arrays, arithmetic)
        rounded = working_dtype(dtype, first)
        return {name: result.astype(rounded, copy=False) for name, result in results.items()}
