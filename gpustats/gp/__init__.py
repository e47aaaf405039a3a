"""Exact Gaussian-process regression, for one data set or a batch of them."""

from gpustats.gp.model import RBF
from gpustats.gp.regression import Prediction, log_marginal_likelihood, predict

__all__ = ["RBF", "Prediction", "log_marginal_likelihood", "predict"]
