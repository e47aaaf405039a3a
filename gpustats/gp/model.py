"""Covariance functions."""

from dataclasses import dataclass

import numpy as np

from gpustats._core import checks
from gpustats._core.arrays import ArrayLike, Shape
from gpustats._core.batch import Parameters


@dataclass(frozen=True, eq=False, init=False)
class RBF(Parameters):
    """``variance * exp(-sum(((a - b) / lengthscale)**2) / 2)``, or a batch of such covariances.

    Parameters
    ----------
    lengthscale : float or (..., 1 or D) array
        The last axis runs over the dimensions, so one length scale per member is (B, 1).
    variance : float or (...) array

    Examples
    --------
    >>> RBF(lengthscale=[[0.5], [2.0]], variance=3.0).batch_shape
    (2,)
    """

    lengthscale: np.ndarray
    variance: np.ndarray

    def __init__(self, lengthscale: ArrayLike = 1.0, variance: ArrayLike = 1.0) -> None:
        lengthscale = checks.finite_parameter(lengthscale, "lengthscale")
        variance = checks.finite_parameter(variance, "variance")
        checks.reject(lengthscale <= 0, lengthscale, "lengthscale", "it must be positive.")
        checks.reject(variance <= 0, variance, "variance", "it must be positive.")
        lengthscale = np.atleast_1d(lengthscale)
        checks.require_axes(lengthscale, "lengthscale", "1 or D")
        self._settle(lengthscale=(lengthscale, 1), variance=(variance, 0))

    @property
    def batch_shape(self) -> Shape:
        return self.variance.shape
