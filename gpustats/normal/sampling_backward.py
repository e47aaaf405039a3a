"""The samplers' backward passes. Each draws the forward call's noise again, from its seed."""

from numpy.typing import DTypeLike

from gpustats._reparameterised._backend import BACKENDS, Call
from gpustats._reparameterised.arguments import (
    Arrays,
    Seed,
    converted,
    gaussian,
    mixture,
    same_noise,
)
from gpustats._reparameterised.layout import work_of_backward
from gpustats._reparameterised.passes import layout_of, run
from gpustats._reparameterised.records import Noise
from gpustats._runtime import executor
from gpustats._runtime.arrays import FLOAT64, ArrayLike, working_dtype
from gpustats._runtime.device import Device
from gpustats._runtime.spreading import spread
from gpustats.normal.results import Gradients


@spread(work_of_backward)
def sample_backward(
    grad_z: ArrayLike,
    grad_log_q: ArrayLike,
    mean: ArrayLike,
    log_var: ArrayLike | None = None,
    *,
    cholesky: ArrayLike | None = None,
    n_samples: int | None = None,
    antithetic: bool = False,
    path_derivative: bool = False,
    rng: Seed,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Gradients:
    """A loss's gradients for the arguments of `sample`, from those for its results.

    Parameters
    ----------
    grad_z, grad_log_q : arrays
        The gradients for `z` and `log_q`. They broadcast to those shapes, so 0 stands for a result
        that the loss does not use.
    mean, log_var, cholesky, n_samples, antithetic, rng, dtype
        What the forward call was given. `rng` must be a seed, not None or a Generator.
    path_derivative : bool
        Lets `log_q` depend on the parameters through `z` alone. What that drops averages to zero
        provided that `grad_log_q` does not depend on the draws, as in an ELBO. The gradient's
        variance then vanishes as the Gaussian nears the posterior.
    device, check
        The common options; see `gpustats`.

    Returns
    -------
    Gradients
        With `mean`, and `log_var` or `cholesky`.

    Examples
    --------
    The mean of z^2 is mean^2 + exp(log_var):

    >>> draws = dict(n_samples=100_000, antithetic=True, rng=0)
    >>> z, _ = normal.sample([3.0], [0.0], **draws)
    >>> gradients = sample_backward(2 * z / len(z), 0, [3.0], [0.0], **draws)
    >>> print(gradients.mean.round(1), gradients.log_var.round(1))
    [6.] [1.]
    """
    arrays = converted(grad_z=grad_z, grad_log_q=grad_log_q) | gaussian(mean, log_var, cholesky)
    noise = same_noise(rng, n_samples, antithetic)
    return Gradients(**_backward(arrays, noise, path_derivative, dtype, device, check))


@spread(work_of_backward)
def sample_mixture_backward(
    grad_z: ArrayLike,
    grad_log_q: ArrayLike,
    mean: ArrayLike,
    log_var: ArrayLike | None = None,
    logits: ArrayLike | None = None,
    *,
    loss: ArrayLike | None,
    cholesky: ArrayLike | None = None,
    n_samples: int | None = None,
    antithetic: bool = False,
    path_derivative: bool = False,
    rng: Seed,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Gradients:
    """`sample_backward` for `sample_mixture`, with the score function for the choice of component.

    The logits get each draw's loss, less a baseline, times the gradient of its component's log
    probability. The baseline is the mean loss of the row's other draws, leaving out an antithetic
    partner. If there are no others it is zero, and any constant may be taken off `loss` instead.

    Parameters
    ----------
    grad_z, grad_log_q, mean, log_var, logits, cholesky, n_samples, antithetic, path_derivative
        As in `sample_backward`.
    loss : array shaped like `log_q`, or None
        Each draw's own term of the loss, so that the loss is their sum. The logits' gradient would
        be biased without it, so None leaves that gradient out.
    rng, dtype, device, check
        As in `sample_backward`.

    Returns
    -------
    Gradients
        With `mean`, `log_var` or `cholesky`, and `logits`.

    Examples
    --------
    The mean of z is 10 times the second weight:

    >>> mixture, draws = ([[0.0], [10.0]], 0.0, [0.0, 0.0]), dict(n_samples=100_000, rng=0)
    >>> z = normal.sample_mixture(*mixture, **draws).z
    >>> found = sample_mixture_backward(1 / len(z), 0, *mixture, loss=z[:, 0] / len(z), **draws)
    >>> print(found.logits.round(1))
    [-2.5  2.5]
    """
    arrays = converted(grad_z=grad_z, grad_log_q=grad_log_q)
    if loss is not None:
        arrays |= converted(loss=loss)
    arrays |= mixture(mean, log_var, cholesky, logits)
    noise = same_noise(rng, n_samples, antithetic)
    return Gradients(**_backward(arrays, noise, path_derivative, dtype, device, check))


@spread(work_of_backward)
def sample_stratified_backward(
    grad_z: ArrayLike,
    grad_log_q: ArrayLike,
    grad_weights: ArrayLike,
    mean: ArrayLike,
    log_var: ArrayLike | None = None,
    logits: ArrayLike | None = None,
    *,
    cholesky: ArrayLike | None = None,
    n_samples: int | None = None,
    antithetic: bool = False,
    path_derivative: bool = False,
    rng: Seed,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Gradients:
    """`sample_backward` for `sample_stratified`.

    Parameters
    ----------
    grad_z, grad_log_q, grad_weights : arrays
        The gradients for the three results. For the loss ``sum(weights * f(z, log_q))`` they are
        `weights` times the two gradients of ``f``, and ``f`` itself.
    mean, log_var, logits, cholesky, n_samples, antithetic, path_derivative
        As in `sample_backward`. For the path derivative, `grad_log_q` must be `weights` times what
        does not depend on the draw or its component.
    rng, dtype, device, check
        As in `sample_backward`.

    Returns
    -------
    Gradients
        With `mean`, `log_var` or `cholesky`, and `logits`.

    Examples
    --------
    >>> mixture = [[0.0], [10.0]], -40.0, [0.0, 0.0]
    >>> z, _, weights = normal.sample_stratified(*mixture, rng=0)
    >>> found = sample_stratified_backward(weights[:, None], 0, z[:, 0], *mixture, rng=0)
    >>> print(found.logits.round(6))
    [-2.5  2.5]
    """
    arrays = converted(grad_z=grad_z, grad_log_q=grad_log_q, grad_weights=grad_weights)
    arrays |= mixture(mean, log_var, cholesky, logits)
    noise = same_noise(rng, n_samples, antithetic, stratified=True)
    return Gradients(**_backward(arrays, noise, path_derivative, dtype, device, check))


def _backward(
    arrays: Arrays,
    noise: Noise,
    path_derivative: bool,
    dtype: DTypeLike | None,
    device: Device,
    check: bool,
) -> Arrays:
    with Call(BACKENDS, device, check, *arrays.values()) as call:
        dtype = working_dtype(dtype, arrays["mean"])
        if "loss" in arrays and (n_samples := noise.n_samples or 1) > 1 + noise.antithetic:
            rows = layout_of(arrays, noise).row_shape
            loss, backend = arrays["loss"], BACKENDS.reference
            if not executor.slice_bytes(call, 8 * loss.size):
                loss, backend = call.put(loss, dtype), call.backend
            loss = loss.reshape(1, n_samples, loss.size // n_samples)
            arrays["totals"] = backend.sum_axis(loss, FLOAT64, call.flag).reshape(rows)
        options = {"noise": noise, "path_only": bool(path_derivative)}
        unread = "" if "logits" in arrays or "cholesky" in arrays else "mean"
        return run(call, "sample_backward", arrays, dtype, unread, **options)
