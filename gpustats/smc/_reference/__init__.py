"""The primitives of `smc` in NumPy."""

from gpustats.smc._reference.dynamics import density_tables, tables
from gpustats.smc._reference.filtering import advance, most_moves, scratch_bytes, simulate
from gpustats.smc._reference.history import paths, quantiles
from gpustats.smc._reference.resampling import resample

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
