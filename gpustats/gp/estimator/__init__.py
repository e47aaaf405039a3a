"""The drop-in for scikit-learn's class."""

from gpustats.gp.estimator.regressor import GaussianProcessRegressor

__all__ = ["GaussianProcessRegressor"]
