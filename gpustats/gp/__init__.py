"""Gaussian-process regression and classification, for one data set or a batch of them.

`GaussianProcessRegressor`, the drop-in for scikit-learn's class, imports scikit-learn when first
named.
"""

from typing import TYPE_CHECKING

from gpustats.gp.conditioning import condition
from gpustats.gp.covariances import (
    RBF,
    Linear,
    Matern,
    Oscillator,
    Periodic,
    RationalQuadratic,
    RotatedMatern,
    White,
)
from gpustats.gp.fitted import Fit
from gpustats.gp.fitting import fit
from gpustats.gp.model import Constant, Covariance, Product, Sum
from gpustats.gp.posterior import Posterior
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
    "Oscillator",
    "Periodic",
    "Posterior",
    "Prediction",
    "Product",
    "RationalQuadratic",
    "RotatedMatern",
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
