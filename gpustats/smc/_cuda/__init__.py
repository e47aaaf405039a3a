"""The primitives of `smc` as launches of kernels/smc/."""

from gpustats.smc._cuda.filtering import advance, scratch_bytes, simulate
from gpustats.smc._cuda.history import paths, quantiles
from gpustats.smc._cuda.models import density_tables, tables
from gpustats.smc._cuda.tiles import resample

__all__ = [
    "advance",
    "density_tables",
    "paths",
    "quantiles",
    "resample",
    "scratch_bytes",
    "simulate",
    "tables",
]
