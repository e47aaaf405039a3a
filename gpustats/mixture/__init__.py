"""Gaussian mixtures, fitted by expectation-maximisation."""

from gpustats.mixture.fitting import EMStep, Fit, em_step, fit
from gpustats.mixture.model import Model
from gpustats.mixture.scoring import logpdf, predict, responsibilities

__all__ = ["EMStep", "Fit", "Model", "em_step", "fit", "logpdf", "predict", "responsibilities"]
