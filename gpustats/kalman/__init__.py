"""Linear-Gaussian state-space models, exactly: ARIMA, structural models and your own."""

from gpustats._statespace.linear_gaussian import LinearGaussian
from gpustats._statespace.system import System
from gpustats.kalman.fitting import fit
from gpustats.kalman.forecasting import forecast
from gpustats.kalman.inference import filter, log_likelihood, log_likelihood_and_gradient, smooth
from gpustats.kalman.model import Model
from gpustats.kalman.ready_made import arima, structural
from gpustats.kalman.results import Filtered, Fit, Forecast, Selection, Smoothed, ValueAndGradient
from gpustats.kalman.sampling import sample_states
from gpustats.kalman.selection import select

__all__ = [
    "Filtered",
    "Fit",
    "Forecast",
    "LinearGaussian",
    "Model",
    "Selection",
    "Smoothed",
    "System",
    "ValueAndGradient",
    "arima",
    "filter",
    "fit",
    "forecast",
    "log_likelihood",
    "log_likelihood_and_gradient",
    "sample_states",
    "select",
    "smooth",
    "structural",
]
