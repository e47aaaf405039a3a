"""The package's warnings and errors."""

import sys
import warnings
from types import FrameType

import numpy as np


class NumericalError(np.linalg.LinAlgError):
    """The input was valid, but the computation failed for every member of the batch."""


class NumericalWarning(RuntimeWarning):
    """Some members of a batch failed, or their results deserve a second look."""


class ConvergenceWarning(UserWarning):
    """A fit stopped before it had converged."""


class DeviceWarning(UserWarning):
    """The machine has an NVIDIA driver, but the work runs on the CPU."""


def warn(message: str, category: type[Warning] = NumericalWarning) -> None:
    """Warn at the first line outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "gpustats":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
