"""Particle filters (sequential Monte Carlo)."""

from gpustats._statespace.linear_gaussian import LinearGaussian
from gpustats.distributions import (
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    Distribution,
    Exponential,
    Gamma,
    LogNormal,
    MultivariateNormal,
    NegativeBinomial,
    Normal,
    Poisson,
    StudentT,
    Uniform,
    VonMises,
)
from gpustats.smc.filtering import Step, filter, initial_particles, step
from gpustats.smc.iterated import IF2Result, if2
from gpustats.smc.kalman import KalmanResult, kalman_filter
from gpustats.smc.metropolis import PMMHResult, pmmh
from gpustats.smc.model import Model
from gpustats.smc.ready_made import bearings_only, sir, stochastic_volatility
from gpustats.smc.resampling import resample
from gpustats.smc.results import FilterResult, Simulation, SmoothResult
from gpustats.smc.simulation import simulate
from gpustats.smc.smoothing import smooth

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Distribution",
    "Exponential",
    "FilterResult",
    "Gamma",
    "IF2Result",
    "KalmanResult",
    "LinearGaussian",
    "LogNormal",
    "Model",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "PMMHResult",
    "Poisson",
    "Simulation",
    "SmoothResult",
    "Step",
    "StudentT",
    "Uniform",
    "VonMises",
    "bearings_only",
    "filter",
    "if2",
    "initial_particles",
    "kalman_filter",
    "pmmh",
    "resample",
    "simulate",
    "sir",
    "smooth",
    "step",
    "stochastic_volatility",
]
