"""The primitives of `normal` as launches of kernels/normal/."""

from gpustats._reparameterised._cuda.adam import ascend
from gpustats._reparameterised._cuda.closed_forms import (
    divergence,
    divergence_backward,
    entropy,
    entropy_backward,
)
from gpustats._reparameterised._cuda.draws import logpdf, sample
from gpustats._reparameterised._cuda.gradients import logpdf_backward, sample_backward
from gpustats._reparameterised._cuda.plans import scratch_bytes
from gpustats._reparameterised._cuda.sums import sum_axis

__all__ = [
    "ascend",
    "divergence",
    "divergence_backward",
    "entropy",
    "entropy_backward",
    "logpdf",
    "logpdf_backward",
    "sample",
    "sample_backward",
    "scratch_bytes",
    "sum_axis",
]
