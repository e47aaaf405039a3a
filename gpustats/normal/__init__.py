"""Reparameterised draws from diagonal Gaussians and their mixtures, and their log densities."""

from gpustats.normal.density import logpdf, mixture_logpdf
from gpustats.normal.sampling import MixtureSample, Sample, sample, sample_mixture

__all__ = ["MixtureSample", "Sample", "logpdf", "mixture_logpdf", "sample", "sample_mixture"]
