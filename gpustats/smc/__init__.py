"""Particle filters (sequential Monte Carlo)."""

from gpustats.smc.filtering import FilterResult, Step, filter, initial_particles, step
from gpustats.smc.kalman import KalmanResult, kalman_filter
from gpustats.smc.model import LinearGaussian
from gpustats.smc.resampling import resample

__all__ = [
    "FilterResult",
    "KalmanResult",
    "LinearGaussian",
    "Step",
    "filter",
    "initial_particles",
    "kalman_filter",
    "resample",
    "step",
]
