"""Every operation that a traced function may use, with its NumPy and CUDA forms."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from gpustats._compiler import special as _special


class TypeRule(enum.Enum):
    """How the kind of an operation's result follows from its arguments."""

    REAL = enum.auto()
    SUM = enum.auto()  # keeps counts exact, also beside numbers that all particles share
    PRODUCT = enum.auto()  # keeps counts exact
    WHOLE = enum.auto()  # gives a count
    DOUBLE = enum.auto()  # takes and gives float64
    COMPARISON = enum.auto()
    LOGIC = enum.auto()


class Operation(NamedTuple):
    evaluate: Callable[..., Any]
    spelling: str
    rule: TypeRule = TypeRule.REAL


def _ufuncs(rule: TypeRule, module: Any = np, **spellings: str) -> dict[str, Operation]:
    return {name: Operation(getattr(module, name), c, rule) for name, c in spellings.items()}


def _calls(arguments: str, names: str) -> dict[str, str]:
    """Functions that CUDA names as NumPy does, bar `asin` for `arcsin` and the like."""
    return {name: f"{name.replace('arc', 'a')}({arguments})" for name in names.split()}


OPERATIONS = {
    **_ufuncs(
        TypeRule.REAL,
        **_calls("{0}", "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh"),
        **_calls("{0}", "arcsin arccos arctan arcsinh arccosh arctanh"),
        **_calls("{0}, {1}", "arctan2 hypot copysign"),
        divide="{0} / {1}",
        reciprocal="1 / {0}",
        power="pow({0}, {1})",
        logaddexp="log_add_exp({0}, {1})",
    ),
    **_ufuncs(
        TypeRule.REAL,
        special,
        gammaln="lgamma({0})",
        **_calls("{0}", "erf erfc expit log_expit ndtr log_ndtr ndtri_exp"),
    ),
    **_ufuncs(
        TypeRule.DOUBLE,
        special,
        betainc="betainc({0}, {1}, {2})",
        **_calls("{0}, {1}", "gammainc gammaincc"),
    ),
    **_ufuncs(
        TypeRule.DOUBLE,
        _special,
        beta_binomial_cdf="beta_binomial_cdf({0}, {1}, {2}, {3})",
        midway="midway({0}, {1})",
    ),
    **_ufuncs(
        TypeRule.REAL,
        _special,
        deviance="deviance({0}, {1}, {2})",
        **_calls("{0}", "stirling_rest log_scaled_bessel bessel_slope capped"),
        chain="chain({0}, {1})",
    ),
    **_ufuncs(
        TypeRule.SUM,
        add="{0} + {1}",
        subtract="{0} - {1}",
        negative="-{0}",
        absolute="fabs({0})",
        remainder="modulo({0}, {1})",
        where="{0} ? {1} : {2}",
        **_calls("{0}, {1}", "maximum minimum fmod floor_divide"),
    ),
    "widen": Operation(lambda x: np.asarray(x, float), "{0}", TypeRule.DOUBLE),  # to float64
    # A writer spells these two itself.
    "table": Operation(lambda *entries: np.stack(np.broadcast_arrays(*entries), axis=-1), ""),
    "look_up": Operation(_special.look_up, "", TypeRule.DOUBLE),
    **_ufuncs(TypeRule.PRODUCT, multiply="{0} * {1}"),
    **_ufuncs(TypeRule.WHOLE, **_calls("{0}", "floor ceil trunc rint sign")),
    "number": Operation(lambda truth: np.multiply(truth, 1.0), "{0} ? 1.0 : 0.0", TypeRule.WHOLE),
    **_ufuncs(
        TypeRule.COMPARISON,
        less="{0} < {1}",
        less_equal="{0} <= {1}",
        greater="{0} > {1}",
        greater_equal="{0} >= {1}",
        equal="{0} == {1}",
        not_equal="{0} != {1}",
        **_calls("{0}", "isnan isinf isfinite"),
    ),
    **_ufuncs(
        TypeRule.LOGIC,
        logical_and="{0} && {1}",
        logical_or="{0} || {1}",
        logical_xor="{0} != {1}",
        logical_not="!{0}",
    ),
}

# Ufuncs that are written in terms of those.
COMPOSITES: dict[str, Callable[..., Any]] = {
    "positive": lambda x: x + 0,
    **dict.fromkeys(("conjugate", "real"), lambda x: x),
    "square": lambda x: x * x,
    "fabs": abs,
    "float_power": lambda x, y: x**y,
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "fmax": lambda x, y: np.where(np.isnan(y) | (x > y), x, y),
    "fmin": lambda x, y: np.where(np.isnan(y) | (x < y), x, y),
    "heaviside": lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    "signbit": lambda x: np.copysign(1, x) < 0,
    "logaddexp2": lambda x, y: np.logaddexp(x * np.log(2), y * np.log(2)) / np.log(2),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (np.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / np.pi)),
    "logit": lambda x: np.log(x / (1 - x)),
    "ndtri": lambda p: special.ndtri_exp(np.log(p)),
    "psi": _special.digamma,
    "xlog1py": lambda x, y: np.where(x == 0, 0, x * np.log1p(y)),
    "betaln": lambda a, b: special.gammaln(a) + special.gammaln(b) - special.gammaln(a + b),
    "xlogy": lambda x, y: np.where(x == 0, 0, x * np.log(y)),
}

# What &, |, ^ and ~ mean between truth values.
BITWISE = {
    "bitwise_and": "logical_and",
    "bitwise_or": "logical_or",
    "bitwise_xor": "logical_xor",
    "invert": "logical_not",
}
