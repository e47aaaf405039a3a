"""L-BFGS with bounds, for many runs at once, whose steps stay on the device."""

from gpustats._fitting.lbfgs._records import MEMORY, StoppingRule
from gpustats._fitting.lbfgs.search import maximise

__all__ = ["MEMORY", "StoppingRule", "maximise"]
