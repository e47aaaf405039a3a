"""Your own model of independent rows, fitted or sampled for every data set of a batch."""

from gpustats.infer.approximating import variational
from gpustats.infer.fitting import fit
from gpustats.infer.model import Model
from gpustats.infer.prediction import log_likelihood, predict, residuals, simulate
from gpustats.infer.results import Approximation, Chains, Fit
from gpustats.infer.sampling import nuts

__all__ = [
    "Approximation",
    "Chains",
    "Fit",
    "Model",
    "fit",
    "log_likelihood",
    "nuts",
    "predict",
    "residuals",
    "simulate",
    "variational",
]
