"""The primitives of `normal` in NumPy. See `_records` for what they take and return."""

from gpustats._reparameterised._reference.adam import ascend
from gpustats._reparameterised._reference.closed_forms import (
    divergence,
    divergence_backward,
    entropy,
    entropy_backward,
)
from gpustats._reparameterised._reference.draws import logpdf, sample
from gpustats._reparameterised._reference.gradients import logpdf_backward, sample_backward
from gpustats._reparameterised._reference.items import scratch_bytes, sum_axis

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
