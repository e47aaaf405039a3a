"""Formulas that several distributions share. They take plain arrays and traced values alike.

Terms that no particle changes are bracketed together, so that a filter computes them once a step.
"""

import functools
from typing import Any

import numpy as np
from scipy import special

from gpustats._compiler.special import LOG_2PI
from gpustats._compiler.values import Traced, apply, as_traced_array, is_traced
from gpustats._runtime.arrays import ArrayLike, as_parameter


def numbers(value: ArrayLike, name: str) -> Any:
    """A traced value as it is, and any other as float64."""
    if isinstance(value, Traced):
        return value
    return (as_traced_array(value) if is_traced(value) else as_parameter(value, name))[()]


def where(condition: Any, yes: Any, no: Any) -> Any:
    return apply("where", condition, yes, no)


def log_normal(x: Any, loc: Any, scale: Any) -> Any:
    z = (x - loc) * (np.sqrt(0.5) * (1 / scale))
    return (-0.5 * LOG_2PI - np.log(scale)) - z * z


def normal_log_tails(z: Any) -> tuple[Any, Any]:
    return special.log_ndtr(z), special.log_ndtr(-z)


def normal_quantile(log_below: Any, log_above: Any) -> Any:
    return where(log_below < log_above, 1, -1) * special.ndtri_exp(np.minimum(log_below, log_above))


def log_poisson(k: Any, mean: Any) -> Any:
    """``log(mean^k exp(-mean) / k!)``, also where k is not whole."""
    return -apply("stirling_rest", k) - apply("deviance", k, mean, k - mean)


def log_binomial(k: Any, others: Any, p: Any, q: Any, gap: Any) -> Any:
    """Of k successes and `others` failures, where ``q = 1 - p`` and `gap` is k less its mean."""
    n, rest = k + others, functools.partial(apply, "stirling_rest")
    ways = rest(n) - rest(k) - rest(others)
    return ways - apply("deviance", k, n * p, gap) - apply("deviance", others, n * q, -gap)


def log_difference(larger: Any, smaller: Any) -> Any:
    """``log(exp(larger) - exp(smaller))``."""
    return where(smaller == -np.inf, larger, larger + np.log(-np.expm1(smaller - larger)))


def at_an_end(power: Any, log_height: Any) -> Any:
    """The log density at 0 of one that goes as ``x^(power - 1)``."""
    return where(power == 1, log_height, where(power < 1, np.inf, -np.inf))
