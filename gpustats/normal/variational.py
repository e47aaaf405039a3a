"""Variational inference: the Gaussian, or mixture of them, that is nearest to a given density."""

import math

import numpy as np
from numpy.typing import DTypeLike

from gpustats._reparameterised import variational
from gpustats._reparameterised._backend import BACKENDS, Call
from gpustats._reparameterised.approximation import Approximation
from gpustats._runtime import checks
from gpustats._runtime.arrays import (
    Array,
    ArrayLike,
    as_array,
    working_dtype,
)
from gpustats._runtime.batch import broadcast_batches
from gpustats._runtime.device import Device
from gpustats._runtime.philox import Rng, key_from
from gpustats._runtime.progress import Progress
from gpustats.normal._gradient_check import check_gradient
from gpustats.normal._target import LogDensity, Target
from gpustats.normal.results import VariationalFit
from gpustats.normal.sampling import sample


def fit_variational(
    log_density: LogDensity,
    init: ArrayLike,
    *,
    covariance_type: str | None = None,
    n_components: int | None = None,
    scale: ArrayLike = 1.0,
    means_init: ArrayLike | None = None,
    n_samples: int = 32,
    learning_rate: float = 0.1,
    max_iter: int = 10_000,
    tol: float = 0.03,
    n_draws: int = 1000,
    rng: Rng = None,
    progress: bool = True,
    dtype: DTypeLike | None = None,
    device: Device = None,
) -> VariationalFit:
    """Maximise the ELBO by Adam, for each problem of a batch.

    Parameters
    ----------
    log_density : function
        From points of shape (n, ..., D), it returns their log densities, (n, ...), and the
        gradients of those, (n, ..., D). The density needs no normalising, but must be positive
        everywhere. The points are CuPy's if `init` is, and otherwise NumPy's. The gradient is
        checked once against the values, and a wrong entry is an error.
    init : (..., D) array
        The first mean of each problem. Its dtype sets the precision.
    covariance_type : "full" or "diag", optional
        By default "full", unless there are over 100 dimensions, or over 2^24 entries in the batch's
        covariances.
    n_components : int, optional
        Fit a mixture of that many Gaussians.
    scale : (..., D) array
        The first standard deviations. A mixture's means are scattered this far about `init`.
    means_init : (..., K, D) array, optional
        The first means of a mixture, in place of those.
    n_samples : int
        The draws from each component at each step. They come in antithetic pairs.
    learning_rate : float
        The first steps, in standard deviations of the fit. It halves as a member settles.
    max_iter : int
    tol : float
        A member has converged when it has settled, and the steps leave less noise than this in its
        parameters, in standard deviations of the fit. 0 runs `max_iter` steps.
    n_draws : int
        The draws that are kept, and that give `elbo` and `pareto_k`.
    rng, progress, dtype, device
        The common options; see `gpustats`.

    Returns
    -------
    VariationalFit

    Examples
    --------
    >>> def log_density(z):
    ...     return -0.5 * (((z - 3) / 0.1) ** 2).sum(axis=-1), -(z - 3) / 0.1**2
    >>> fit = fit_variational(log_density, np.zeros(2), rng=0)
    >>> print(fit.mean.round(6), fit.cholesky.diagonal().round(6))
    [3. 3.] [0.1 0.1]
    """
    if not callable(log_density):
        raise TypeError(f"log_density is of type {type(log_density).__name__}; pass a function.")
    generator, init = np.random.default_rng(key_from(rng)), as_array(init, "init")
    means, deviations, is_mixture = _starts(init, scale, means_init, n_components, generator)
    batch_shape, own_shape = means.shape[:-2], means.shape[-2:]
    count, dtype = math.prod(batch_shape), working_dtype(dtype, init)
    is_full = variational.is_full(covariance_type, count * own_shape[0], own_shape[1])
    options = variational.Options(n_samples, learning_rate, max_iter, tol, n_draws).checked()
    means, deviations = means.reshape(count, *own_shape), deviations.reshape(count, *own_shape)

    def check(reasons: np.ndarray) -> None:
        """An error that matters shows in the fit's own deviations. Without a fit, those of the
        start must do."""
        if count:
            with np.errstate(all="ignore"):
                start = means[:, 0], deviations[:, 0]
                around = np.where((reasons == "converged")[:, None], q.first_component(), start)
                settings = batch_shape, options.n_samples, generator
                check_gradient(target, around[0], around[1], *settings)

    with Call(BACKENDS, device, False, init) as call:
        target = Target(call, log_density, batch_shape, dtype)
        scales = deviations[..., None] * np.eye(own_shape[1]) if is_full else deviations
        q = Approximation(call, means, scales, is_full, is_mixture, dtype)
        bar = Progress("normal.fit_variational", options.max_iter, progress)
        fields = variational.maximise(call, q, target, options, batch_shape, generator, bar, check)
    fit = VariationalFit(**fields)
    bar.raise_if_interrupted(fit)
    target.report(np.asarray(fit.stop_reason) == "failed")
    variational.report(fields, options)
    return fit


def _starts(
    init: Array,
    scale: ArrayLike,
    means_init: ArrayLike | None,
    n_components: int | None,
    generator: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Means and deviations, both (..., K, D), and whether they are a mixture's."""
    init = checks.finite_parameter(init, "init", "D")
    scale = checks.finite_parameter(scale, "scale")
    checks.reject(scale <= 0, scale, "scale", "a standard deviation must be positive.")
    if scale.shape[-1:] not in ((), (1,), init.shape[-1:]):
        checks.require_trailing(scale, "scale", init.shape[-1:], "like init")
    batch_shape = broadcast_batches(init=init.shape[:-1], scale=scale.shape[:-1])
    if n_components is not None:
        n_components = checks.as_integer(n_components, "n_components", 1)
    if means_init is not None:
        means = checks.finite_parameter(means_init, "means_init", "K", "D")
        wanted = n_components or means.shape[-2], init.shape[-1]
        checks.require_trailing(means, "means_init", wanted, "for these components and init")
        batch_shape = broadcast_batches(init=batch_shape, means_init=means.shape[:-2])
    elif n_components is not None and n_components > 1:
        even, log_var = n_components + n_components % 2, 2 * np.log(scale)
        scattered = sample(
            init, log_var, n_samples=even, antithetic=True, rng=generator, device="cpu"
        ).z
        means = np.moveaxis(scattered[:n_components], 0, -2)
    else:
        means = init[..., None, :]
    shape = batch_shape + means.shape[-2:]
    deviations = np.broadcast_to(np.atleast_1d(scale)[..., None, :], shape)
    return (
        np.broadcast_to(means, shape),
        deviations,
        not (n_components is None and means_init is None),
    )
