"""The package's warnings and errors."""

import contextlib
import contextvars
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from gpustats._runtime import share


class NumericalError(np.linalg.LinAlgError):
    """The input was valid, but the computation failed for every member of the batch."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a fit. `fit` is what the call would have returned, as far as it had come."""

    def __init__(self, fit: Any) -> None:
        super().__init__(fit)
        self.fit = fit

    def __str__(self) -> str:
        return "The fit so far is this exception's .fit; in a notebook, sys.last_value.fit."


class NumericalWarning(RuntimeWarning):
    """Some members of a batch failed, or their results deserve a second look."""


class ConvergenceWarning(UserWarning):
    """A fit stopped before it had converged."""


class DeviceWarning(UserWarning):
    """The machine has an NVIDIA driver, but the work runs on the CPU."""


is_silenced = contextvars.ContextVar("is_silenced", default=False)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """For the candidates of a selection, which itself speaks only of the winners."""
    token = is_silenced.set(True)
    try:
        yield
    finally:
        is_silenced.reset(token)


def warn(message: str, category: type[Warning] = NumericalWarning) -> None:
    """Warn at the first line outside this package. A share of a batch sends its warnings back."""
    if is_silenced.get():
        return None
    if (own := share.current()) is not None:
        return own.warnings.append((message, category))
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "gpustats":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
