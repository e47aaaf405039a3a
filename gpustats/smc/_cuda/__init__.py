"""The primitives of `smc` as launches of kernels/smc/."""

from gpustats.smc._cuda.filtering import advance, most_moves, scratch_bytes, simulate
from gpustats.smc._cuda.history import paths, quantiles
from gpustats.smc._cuda.models import density_tables, tables
from gpustats.smc._cuda.tiles import resample

__all__ = [
    "advance",
    "density_tables",
    "most_moves",
    "paths",
    "quantiles",
    "resample",
    "scratch_bytes",
    "simulate",
    "tables",
]
