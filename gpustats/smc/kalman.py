"""The exact filter of a linear-Gaussian model."""

from dataclasses import dataclass

from gpustats._runtime import checks
from gpustats._runtime.arrays import Array, ArrayLike, Shape
from gpustats._runtime.batch import Batched
from gpustats._runtime.device import Device
from gpustats._runtime.tabular import tabular
from gpustats._statespace.job import Job, Series
from gpustats._statespace.linear_gaussian import LinearGaussian
from gpustats._statespace.passes import Passes
from gpustats._statespace.sources import source_of
from gpustats.smc._arguments import SERIES, as_observations, work_of


@dataclass(frozen=True, eq=False)
class KalmanResult(Batched):
    """The result of `kalman_filter`, in float64. It indexes like an array of its batch shape.

    Attributes
    ----------
    log_likelihood : (...) array
    mean, variance : (..., T, D) arrays
        Of the state at each step, given the observations up to that step.
    covariance : (..., T, D, D) array
    """

    log_likelihood: Array
    mean: Array
    variance: Array
    covariance: Array

    @property
    def batch_shape(self) -> Shape:
        return self.log_likelihood.shape


@tabular(SERIES, work_of)
def kalman_filter(
    observations: ArrayLike, model: LinearGaussian, *, device: Device = None, check: bool = True
) -> KalmanResult:
    """The exact answer that `filter` estimates, in float64. `gpustats.kalman` does more.

    Parameters
    ----------
    observations : (..., T, E) array
        NaN marks a missing channel.
    model : LinearGaussian
    device, check
        The common options; see `gpustats`.

    Returns
    -------
    KalmanResult

    Examples
    --------
    >>> random_walk = LinearGaussian(1, 1, 1, 1, 0, 0)
    >>> print(kalman_filter([0.5, np.nan, 1.0], random_walk).log_likelihood.round(6))
    -2.953689
    """
    checks.require_type(model, "model", LinearGaussian, "an smc.LinearGaussian")
    series = Series.of(as_observations(observations, model), None, {}, "observations")
    with series.call(device, check) as call:
        job = Job(call, series, source_of(model, False))
        totals, out = job.run(Passes.filter, ("mean", "variance", "covariance"))
        return KalmanResult(job.log_likelihood(totals), *job.by_step(out[:3]))
