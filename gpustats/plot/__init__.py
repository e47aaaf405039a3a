"""Pictures of models and results, with the `plot` extra: ``from gpustats import plot``.

Each function takes NumPy or CuPy results as they are, draws on `ax` or else on the current axes,
and returns the axes. All but `convergence` draw one member: index a batch first.
"""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("gpustats.plot needs matplotlib: pip install matplotlib") from error

from gpustats.plot.curves import convergence, filtered, forecast, prediction
from gpustats.plot.latent import components, residuals, selection, states
from gpustats.plot.posteriors import curve, traces

__all__ = [
    "components",
    "convergence",
    "curve",
    "filtered",
    "forecast",
    "prediction",
    "residuals",
    "selection",
    "states",
    "traces",
]
