"""The derivative of each operation by each of its arguments."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import special

from gpustats._compiler.operations import OPERATIONS, TypeRule
from gpustats._compiler.rewrites import is_sum_of_squares
from gpustats._compiler.special import LOG_2PI, stirling_slope
from gpustats._compiler.values import Traced, Untraceable, apply

# From the result and the arguments: a number, or a tuple of factors. None stands for zero.
Partial = Callable[..., Any] | None

_STEP = 2.0**-9  # of a shape parameter's own scale, which leaves differences an error near 1e-11


def _root_slope(root: Traced, x: Traced) -> Any:
    flat_at_zero = is_sum_of_squares(x.tape, x.index)
    return 0.5, np.where(x == 0, 0, 1 / root) if flat_at_zero else 1 / root


def _log_normal_density(x: Any) -> Any:
    return -0.5 * (x * x + LOG_2PI)


def _hazard(log_ndtr: Any, x: Any) -> Any:
    """The normal density over its integral up to x. Far out, the logarithms would cancel."""
    fraction = -x
    for k in range(12, 0, -1):
        fraction = k / fraction - x
    return np.where(x < -10, fraction, np.exp(_log_normal_density(x) - log_ndtr))


def _gamma_density(a: Any, x: Any) -> Any:
    inside = np.exp(-apply("stirling_rest", a) - apply("deviance", a, x, a - x)) * (a / x)
    return np.where(x == 0, x ** (a - 1), np.where(x == np.inf, 0, inside))


def _beta_density(a: Any, b: Any, x: Any) -> Any:
    return np.exp(special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - special.betaln(a, b))


def _by_differences(name: str, place: int, _: Any, *arguments: Any) -> Any:
    """For a shape parameter of an integral, whose derivative has no closed form."""
    shape = apply("widen", arguments[place])
    step = apply("widen", np.exp2(np.floor(np.log2(_STEP * np.minimum(shape, np.sqrt(shape))))))

    def at(steps: int) -> Any:
        return apply(name, *arguments[:place], shape + steps * step, *arguments[place + 1 :])

    return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / (12 * step)


def _differences(name: str, *places: int) -> tuple[Partial, ...]:
    return tuple(functools.partial(_by_differences, name, place) for place in places)


def _log_ratio(k: Any, mean: Any, gap: Any) -> Any:
    return np.where(abs(gap) < 0.5 * mean, np.log1p(gap / mean), np.log(k) - np.log(mean))


def _bessel_curvature(slope: Any, x: Any) -> Any:
    return np.where(x == 0, 0.5, -slope * (2 + slope) - (1 + slope) / x)


def _if_above(a: Any, b: Any) -> Any:
    """1 or 0, and a half for a tie."""
    return np.where(a == b, 0.5, a > b)


def _one(*_: Any) -> float:
    return 1.0


_PARTIALS: dict[str, Partial | tuple[Partial, ...]] = {
    "exp": lambda y, x: y,
    "exp2": lambda y, x: (np.log(2), y),
    "expm1": lambda y, x: np.exp(x),
    "log": lambda y, x: 1 / x,
    "log2": lambda y, x: (1 / np.log(2), 1 / x),
    "log10": lambda y, x: (1 / np.log(10), 1 / x),
    "log1p": lambda y, x: 1 / (1 + x),
    "sqrt": _root_slope,
    "cbrt": lambda y, x: (1 / 3, 1 / (y * y)),
    "reciprocal": lambda y, x: (-1.0, y, y),
    "sin": lambda y, x: np.cos(x),
    "cos": lambda y, x: (-1.0, np.sin(x)),
    "tan": lambda y, x: 1 + y * y,
    "sinh": lambda y, x: np.cosh(x),
    "cosh": lambda y, x: np.sinh(x),
    "tanh": lambda y, x: (4.0, special.expit(2 * x), special.expit(-2 * x)),
    "arcsin": lambda y, x: 1 / np.sqrt((1 - x) * (1 + x)),
    "arccos": lambda y, x: -1 / np.sqrt((1 - x) * (1 + x)),
    "arctan": lambda y, x: 1 / (1 + x * x),
    "arcsinh": lambda y, x: 1 / np.hypot(1, x),
    "arccosh": lambda y, x: 1 / np.sqrt((x - 1) * (x + 1)),
    "arctanh": lambda y, x: 1 / ((1 - x) * (1 + x)),
    "arctan2": (
        lambda y, a, b: b / np.hypot(a, b) / np.hypot(a, b),
        lambda y, a, b: -a / np.hypot(a, b) / np.hypot(a, b),
    ),
    "hypot": (
        lambda y, a, b: np.where(y == 0, 0, a / y),
        lambda y, a, b: np.where(y == 0, 0, b / y),
    ),
    "copysign": (lambda y, a, b: np.sign(a) * np.copysign(1, b), None),
    "add": (_one, _one),
    "subtract": (_one, lambda *_: -1.0),
    "negative": lambda y, x: -1.0,
    "absolute": lambda y, x: np.sign(x),
    "multiply": (lambda y, a, b: b, lambda y, a, b: a),
    "chain": (lambda y, a, b: b, lambda y, a, b: a),
    "divide": (lambda y, a, b: 1 / b, lambda y, a, b: (-1.0, y, 1 / b)),
    "power": (lambda y, a, b: (b, a ** (b - 1)), lambda y, a, b: (y, np.log(a))),
    "remainder": (_one, lambda y, a, b: -(a // b)),
    "fmod": (_one, lambda y, a, b: -np.rint((a - y) / b)),
    "floor_divide": (None, None),
    "where": (None, lambda y, c, a, b: 1.0 * c, lambda y, c, a, b: 1.0 * ~c),
    "maximum": (lambda y, a, b: _if_above(a, b), lambda y, a, b: _if_above(b, a)),
    "minimum": (lambda y, a, b: _if_above(b, a), lambda y, a, b: _if_above(a, b)),
    "capped": _one,
    "widen": _one,
    "logaddexp": (lambda y, a, b: special.expit(a - b), lambda y, a, b: special.expit(b - a)),
    "erf": lambda y, x: (2 / np.sqrt(np.pi), np.exp(-x * x)),
    "erfc": lambda y, x: (-2 / np.sqrt(np.pi), np.exp(-x * x)),
    "gammaln": lambda y, x: special.psi(x),
    "expit": lambda y, x: (y, special.expit(-x)),
    "log_expit": lambda y, x: special.expit(-x),
    "ndtr": lambda y, x: np.exp(_log_normal_density(x)),
    "log_ndtr": _hazard,
    "ndtri_exp": lambda y, x: 1 / _hazard(x, y),
    "gammainc": (*_differences("gammainc", 0), lambda y, a, x: _gamma_density(a, x)),
    "gammaincc": (*_differences("gammaincc", 0), lambda y, a, x: -_gamma_density(a, x)),
    "betainc": (*_differences("betainc", 0, 1), lambda y, *others: _beta_density(*others)),
    "beta_binomial_cdf": (None, None, *_differences("beta_binomial_cdf", 2, 3)),
    # The gap is the difference of the other two, so it has no effect of its own.
    "deviance": (
        lambda y, *others: _log_ratio(*others),
        lambda y, k, mean, gap: np.where(k == 0, 1, -gap / mean),
        None,
    ),
    "stirling_rest": lambda y, n: stirling_slope(n),
    "log_scaled_bessel": lambda y, x: apply("bessel_slope", x),
    "bessel_slope": _bessel_curvature,
}


def partial_of(name: str, place: int, result: Traced, arguments: Sequence[Traced]) -> Any:
    """The derivative by the argument at that place: a number, a tuple of factors, or None."""
    if name in OPERATIONS and OPERATIONS[name].rule is TypeRule.WHOLE:
        return None
    if name not in _PARTIALS:
        raise Untraceable(f"A {name} has no derivative.")
    rules = _PARTIALS[name]
    rule = rules[place] if isinstance(rules, tuple) else rules
    return None if rule is None else rule(result, *arguments)
