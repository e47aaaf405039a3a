"""Mixtures of Gaussians or of any distributions, fitted by expectation-maximisation.

`GaussianMixture`, the drop-in for scikit-learn's class, imports scikit-learn when first named.
"""

from typing import TYPE_CHECKING

from gpustats._fitting.conjugate import Prior
from gpustats._fitting.errors import StandardErrors
from gpustats._latent.scope import GeneralStatistics
from gpustats.mixture.conditioning import condition
from gpustats.mixture.criteria import aic, bic, icl
from gpustats.mixture.errors import standard_errors
from gpustats.mixture.fitting import em_step, fit
from gpustats.mixture.general import GeneralModel, Logistic
from gpustats.mixture.model import Model
from gpustats.mixture.results import EMStep, Fit, GeneralFit
from gpustats.mixture.sampling import Draws, sample
from gpustats.mixture.scoring import impute, logpdf, predict, responsibilities
from gpustats.mixture.selection import Selection, select
from gpustats.mixture.streaming import Statistics, statistics, update

__all__ = [
    "Draws",
    "EMStep",
    "Fit",
    "GeneralFit",
    "GeneralModel",
    "GeneralStatistics",
    "Logistic",
    "Model",
    "Prior",
    "Selection",
    "StandardErrors",
    "Statistics",
    "aic",
    "bic",
    "condition",
    "em_step",
    "fit",
    "icl",
    "impute",
    "logpdf",
    "predict",
    "responsibilities",
    "sample",
    "select",
    "standard_errors",
    "statistics",
    "update",
]

if TYPE_CHECKING:
    from gpustats.mixture.estimator import GaussianMixture as GaussianMixture
else:

    def __getattr__(name: str) -> type:
        if name != "GaussianMixture":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from gpustats.mixture.estimator import GaussianMixture

        return GaussianMixture
