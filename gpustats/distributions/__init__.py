"""Probability distributions, for observations, draws and priors.

Each is written once in NumPy. It works on plain arrays, and inside a model it is compiled for the
GPU. A subclass of `Distribution` of your own is treated in the same way.
"""

from gpustats.distributions._ranges import NotNegative, Positive, Probability, Real, Vector, Whole
from gpustats.distributions.base import Distribution, Family
from gpustats.distributions.bounded import Beta, Uniform, VonMises
from gpustats.distributions.discrete import (
    Bernoulli,
    BetaBinomial,
    Binomial,
    Categorical,
    NegativeBinomial,
    Poisson,
)
from gpustats.distributions.inflated import ZeroInflated
from gpustats.distributions.multivariate import MultivariateNormal, MultivariateT
from gpustats.distributions.positive import (
    Exponential,
    Gamma,
    HalfCauchy,
    HalfNormal,
    LogNormal,
    Weibull,
)
from gpustats.distributions.real import Cauchy, Laplace, Normal, StudentT
from gpustats.distributions.regression import Regression
from gpustats.distributions.truncated import Truncated

__all__ = [
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Distribution",
    "Exponential",
    "Family",
    "Gamma",
    "HalfCauchy",
    "HalfNormal",
    "Laplace",
    "LogNormal",
    "MultivariateNormal",
    "MultivariateT",
    "NegativeBinomial",
    "Normal",
    "NotNegative",
    "Poisson",
    "Positive",
    "Probability",
    "Real",
    "Regression",
    "StudentT",
    "Truncated",
    "Uniform",
    "Vector",
    "VonMises",
    "Weibull",
    "Whole",
    "ZeroInflated",
]
