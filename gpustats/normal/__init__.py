"""Reparameterised draws from Gaussians and their mixtures, their log densities, the gradients of
both, and variational inference with them."""

from gpustats.normal.closed_forms import (
    entropy,
    entropy_backward,
    kl_divergence,
    kl_divergence_backward,
)
from gpustats.normal.density import (
    logpdf,
    logpdf_backward,
    mixture_logpdf,
    mixture_logpdf_backward,
)
from gpustats.normal.results import (
    Gradients,
    MixtureSample,
    Sample,
    StratifiedSample,
    VariationalFit,
)
from gpustats.normal.sampling import sample, sample_mixture, sample_stratified
from gpustats.normal.sampling_backward import (
    sample_backward,
    sample_mixture_backward,
    sample_stratified_backward,
)
from gpustats.normal.variational import fit_variational

__all__ = [
    "Gradients",
    "MixtureSample",
    "Sample",
    "StratifiedSample",
    "VariationalFit",
    "entropy",
    "entropy_backward",
    "fit_variational",
    "kl_divergence",
    "kl_divergence_backward",
    "logpdf",
    "logpdf_backward",
    "mixture_logpdf",
    "mixture_logpdf_backward",
    "sample",
    "sample_backward",
    "sample_mixture",
    "sample_mixture_backward",
    "sample_stratified",
    "sample_stratified_backward",
]
