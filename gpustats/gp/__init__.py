"""Exact Gaussian-process regression, for one data set or a batch of them.

`GaussianProcessRegressor`, the drop-in for scikit-learn's class, imports scikit-learn when first
named.
"""

from typing import TYPE_CHECKING

from gpustats.gp.covariances import RBF, Linear, Matern, Periodic, RationalQuadratic, White
from gpustats.gp.fitting import Fit, fit
from gpustats.gp.model import Constant, Covariance, Product, Sum
from gpustats.gp.posterior import Posterior, condition
from gpustats.gp.regression import (
    log_marginal_likelihood,
    log_marginal_likelihood_and_gradient,
    predict,
)
from gpustats.gp.results import JointPrediction, Prediction, ValueAndGradient

__all__ = [
    "RBF",
    "Constant",
    "Covariance",
    "Fit",
    "JointPrediction",
    "Linear",
    "Matern",
    "Periodic",
    "Posterior",
    "Prediction",
    "Product",
    "RationalQuadratic",
    "Sum",
    "ValueAndGradient",
    "White",
    "condition",
    "fit",
    "log_marginal_likelihood",
    "log_marginal_likelihood_and_gradient",
    "predict",
]

if TYPE_CHECKING:
    from gpustats.gp.estimator import GaussianProcessRegressor as GaussianProcessRegressor
else:

    def __getattr__(name: str) -> type:
        if name != "GaussianProcessRegressor":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from gpustats.gp.estimator import GaussianProcessRegressor

        return GaussianProcessRegressor
