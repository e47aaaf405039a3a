"""Draws, each with its log density."""

import functools

from numpy.typing import DTypeLike

from gpustats._reparameterised._backend import BACKENDS, Call
from gpustats._reparameterised.arguments import Arrays, gaussian, mixture, noise_of
from gpustats._reparameterised.layout import work_of
from gpustats._reparameterised.passes import run
from gpustats._reparameterised.records import Noise
from gpustats._runtime.arrays import ArrayLike, working_dtype
from gpustats._runtime.device import Device
from gpustats._runtime.philox import Rng
from gpustats._runtime.spreading import spread
from gpustats.normal.results import MixtureSample, Sample, StratifiedSample


@spread(work_of)
def sample(
    mean: ArrayLike,
    log_var: ArrayLike | None = None,
    *,
    cholesky: ArrayLike | None = None,
    n_samples: int | None = None,
    antithetic: bool = False,
    rng: Rng = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> Sample:
    """Draw ``z = mean + exp(log_var / 2) * eps``, or ``mean + cholesky @ eps``, for normal eps.

    Parameters
    ----------
    mean, log_var : (..., D) arrays
        They broadcast against each other. The dtype of `mean` sets the precision.
    cholesky : (..., D, D) array
        In place of `log_var`: the lower triangular factor of a full covariance.
    n_samples : int, optional
        That many draws for each row, on a new first axis. More of them leave the first unchanged.
    antithetic : bool
        Whether draws ``2 i`` and ``2 i + 1`` have opposite ``eps``. `n_samples` must be even.
    rng, dtype, device, check
        The common options; see `gpustats`. `sample_backward` needs `rng` to be a seed.

    Returns
    -------
    z : ([n_samples,] ..., D) array
    log_q : ([n_samples,] ...) array
        The log density of the exact draw, before `z` was rounded.

    Examples
    --------
    >>> z, log_q = sample(np.zeros((1000, 3)), log_var=-2.0, n_samples=8, rng=0)
    >>> z.shape, log_q.shape
    ((8, 1000, 3), (8, 1000))
    """
    arrays = gaussian(mean, log_var, cholesky)
    return Sample(**_draw(arrays, noise_of(rng, n_samples, antithetic), dtype, device, check))


@spread(work_of)
def sample_mixture(
    mean: ArrayLike,
    log_var: ArrayLike | None = None,
    logits: ArrayLike | None = None,
    *,
    cholesky: ArrayLike | None = None,
    n_samples: int | None = None,
    antithetic: bool = False,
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
        Required, and unnormalised. A component whose logit is ``-inf`` is never drawn.
    cholesky : (..., K, D, D) array
        In place of `log_var`.
    n_samples, antithetic
        As in `sample`. The draws of a pair share their component.
    rng, dtype, device, check
        The common options; see `gpustats`.

    Returns
    -------
    z : ([n_samples,] ..., D) array
    log_q : ([n_samples,] ...) array
        The log density of the exact draw under the whole mixture.
    component : ([n_samples,] ...) int64 array

    Examples
    --------
    >>> sample_mixture([[-5.0], [5.0]], 0.0, logits=[-np.inf, 0.0], n_samples=4, rng=0).component
    array([1, 1, 1, 1])
    """
    arrays, noise = mixture(mean, log_var, cholesky, logits), noise_of(rng, n_samples, antithetic)
    return MixtureSample(**_draw(arrays, noise, dtype, device, check))


@spread(functools.partial(work_of, stratified=True))
def sample_stratified(
    mean: ArrayLike,
    log_var: ArrayLike | None = None,
    logits: ArrayLike | None = None,
    *,
    cholesky: ArrayLike | None = None,
    n_samples: int | None = None,
    antithetic: bool = False,
    rng: Rng = None,
    dtype: DTypeLike | None = None,
    device: Device = None,
    check: bool = True,
) -> StratifiedSample:
    """Draw from every component of a mixture, and weight each draw by its component's probability.

    The sum of ``weights * f(z)`` over the components is an unbiased estimate of the mixture's mean
    of ``f``, and a smooth function of all the parameters, the logits included.

    Parameters
    ----------
    mean, log_var, logits, cholesky, n_samples, antithetic, rng, dtype, device, check
        As in `sample_mixture`. Each component gets `n_samples` draws.

    Returns
    -------
    z : ([n_samples,] K, ..., D) array
        The components come before the batch, so that arrays of the batch's shape broadcast.
    log_q : ([n_samples,] K, ...) array
        The log density of each exact draw under the whole mixture.
    weights : ([n_samples,] K, ...) array
        ``softmax(logits)``.

    Examples
    --------
    >>> z, log_q, weights = sample_stratified([[-5.0], [5.0]], -20.0, np.log([0.3, 0.7]), rng=0)
    >>> print((weights @ z).round(3))
    [2.]
    """
    arrays = mixture(mean, log_var, cholesky, logits)
    noise = noise_of(rng, n_samples, antithetic, stratified=True)
    return StratifiedSample(**_draw(arrays, noise, dtype, device, check))


def _draw(
    arrays: Arrays, noise: Noise, dtype: DTypeLike | None, device: Device, check: bool
) -> Arrays:
    with Call(BACKENDS, device, check, *arrays.values()) as call:
        return run(call, "sample", arrays, working_dtype(dtype, arrays["mean"]), noise=noise)
