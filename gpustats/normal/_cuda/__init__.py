"""The primitives of `normal` as launches of kernels/normal/."""

from gpustats.normal._cuda.adam import ascend
from gpustats.normal._cuda.closed_forms import (
    divergence,
    divergence_backward,
    entropy,
    entropy_backward,
)
from gpustats.normal._cuda.draws import logpdf, sample
from gpustats.normal._cuda.gradients import logpdf_backward, sample_backward
from gpustats.normal._cuda.plans import scratch_bytes
from gpustats.normal._cuda.sums import sum_axis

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
