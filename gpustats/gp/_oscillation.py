"""A damped oscillator's free motion, in NumPy that the compiler can trace.

Time is in radians of the undamped cycle, and `damping` is 1 where it is critical.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

_NEAR_CRITICAL, _TERMS = 0.25, 8  # the squared phase below which a series is used, and its length


def polynomial(coefficients: Sequence[Any], x: Any) -> Any:
    """The constant comes first."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def detuning(damping: Any) -> Any:
    """The damped frequency, or half the gap between the two rates of decay. It is never zero."""
    square = abs((damping - 1) * (damping + 1))
    return np.sqrt(np.where(square > 0, square, 1.0))


def waves(time: Any, damping: Any) -> tuple[Any, Any]:
    """``exp(-damping * time)`` times cos(w * time), and times sin(w * time) / w, where w**2 is
    ``1 - damping**2`` and may be zero or negative."""
    rate, decay = detuning(damping), np.exp(-damping * time)
    square = (damping - 1) * (damping + 1) * time * time
    even, odd = (
        polynomial([1 / math.factorial(2 * k + first) for k in range(_TERMS)], square)
        for first in (0, 1)
    )
    slow, fast = np.exp(-time / (damping + rate)), np.exp(-time * (damping + rate))
    cosine = np.where(damping < 1, decay * np.cos(rate * time), (slow + fast) * 0.5)
    sine = np.where(damping < 1, decay * np.sin(rate * time), (slow - fast) * 0.5) * (1 / rate)
    is_near = abs(square) < _NEAR_CRITICAL
    return np.where(is_near, decay * even, cosine), np.where(is_near, decay * time * odd, sine)
