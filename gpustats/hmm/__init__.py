"""Hidden Markov models.

The drop-ins for hmmlearn's classes, `GaussianHMM`, `GMMHMM`, `CategoricalHMM`, `MultinomialHMM` and
`PoissonHMM`, import scikit-learn when first named.
"""

import importlib
from typing import TYPE_CHECKING

from gpustats._fitting.conjugate import Prior
from gpustats._fitting.errors import StandardErrors
from gpustats._latent.scope import GeneralStatistics
from gpustats.hmm.checking import residuals
from gpustats.hmm.criteria import aic, bic
from gpustats.hmm.emissions import Categorical, Gaussian, Mixture, Multinomial, Poisson, Precomputed
from gpustats.hmm.errors import standard_errors
from gpustats.hmm.fitting import em_step, fit
from gpustats.hmm.general import GeneralModel, Logistic
from gpustats.hmm.gradients import log_likelihood_and_gradient
from gpustats.hmm.inference import filter, forecast, log_likelihood, smooth
from gpustats.hmm.model import Model, TimeVarying
from gpustats.hmm.paths import sample_paths, viterbi
from gpustats.hmm.results import (
    Decoding,
    EMStep,
    Filtered,
    Fit,
    GeneralFit,
    Marginals,
    Simulation,
    ValueAndGradient,
)
from gpustats.hmm.selection import Selection, select
from gpustats.hmm.simulation import simulate, stationary_distribution
from gpustats.hmm.streaming import Statistics, statistics, update

__all__ = [
    "Categorical",
    "Decoding",
    "EMStep",
    "Filtered",
    "Fit",
    "Gaussian",
    "GeneralFit",
    "GeneralModel",
    "GeneralStatistics",
    "Logistic",
    "Marginals",
    "Mixture",
    "Model",
    "Multinomial",
    "Poisson",
    "Precomputed",
    "Prior",
    "Selection",
    "Simulation",
    "StandardErrors",
    "Statistics",
    "TimeVarying",
    "ValueAndGradient",
    "aic",
    "bic",
    "em_step",
    "filter",
    "fit",
    "forecast",
    "log_likelihood",
    "log_likelihood_and_gradient",
    "residuals",
    "sample_paths",
    "select",
    "simulate",
    "smooth",
    "standard_errors",
    "stationary_distribution",
    "statistics",
    "update",
    "viterbi",
]

if TYPE_CHECKING:
    from gpustats.hmm.estimator import GMMHMM as GMMHMM
    from gpustats.hmm.estimator import CategoricalHMM as CategoricalHMM
    from gpustats.hmm.estimator import GaussianHMM as GaussianHMM
    from gpustats.hmm.estimator import MultinomialHMM as MultinomialHMM
    from gpustats.hmm.estimator import PoissonHMM as PoissonHMM
else:

    def __getattr__(name: str) -> type:
        if name not in ("CategoricalHMM", "GaussianHMM", "GMMHMM", "MultinomialHMM", "PoissonHMM"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("gpustats.hmm.estimator"), name)
