"""Hidden Markov models.

The drop-ins for hmmlearn's classes, `GaussianHMM`, `GMMHMM`, `CategoricalHMM`, `MultinomialHMM` and
`PoissonHMM`, import scikit-learn when first named.
"""

import importlib
from typing import TYPE_CHECKING

from gpustats.hmm.criteria import aic, bic
from gpustats.hmm.emissions import Categorical, Gaussian, Mixture, Multinomial, Poisson, Precomputed
from gpustats.hmm.fitting import em_step, fit
from gpustats.hmm.gradients import log_likelihood_and_gradient
from gpustats.hmm.inference import filter, forecast, log_likelihood, smooth
from gpustats.hmm.model import Model, TimeVarying
from gpustats.hmm.paths import sample_paths, viterbi
from gpustats.hmm.prior import Prior
from gpustats.hmm.results import (
    Decoding,
    EMStep,
    Filtered,
    Fit,
    Marginals,
    Simulation,
    ValueAndGradient,
)
from gpustats.hmm.simulation import simulate, stationary_distribution
from gpustats.hmm.streaming import Statistics, statistics, update

__all__ = [
    "Categorical",
    "Decoding",
    "EMStep",
    "Filtered",
    "Fit",
    "Gaussian",
    "Marginals",
    "Mixture",
    "Model",
    "Multinomial",
    "Poisson",
    "Precomputed",
    "Prior",
    "Simulation",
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
    "sample_paths",
    "simulate",
    "smooth",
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
