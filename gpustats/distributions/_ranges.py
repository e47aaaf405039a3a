"""The annotations that say which values a distribution's parameter may take."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np


class Range(NamedTuple):
    holds: Callable[[Any], Any]
    wording: str
    link: str = "identity"  # the scale on which it is fitted: also "log", "logit", or "" for never
    axes: tuple[str, ...] = ()  # the parameter's own, which follow any batch axes


def _is_not_negative(x: Any) -> Any:
    return (x >= 0) & (x < np.inf)


FINITE = Range(np.isfinite, "finite")

Real = Annotated[Any, FINITE]
Positive = Annotated[Any, Range(lambda x: (x > 0) & (x < np.inf), "positive and finite", "log")]
NotNegative = Annotated[Any, Range(_is_not_negative, "finite and not negative", "log")]
Probability = Annotated[Any, Range(lambda x: (x >= 0) & (x <= 1), "from 0 to 1", "logit")]
Whole = Annotated[
    Any,
    Range(lambda x: _is_not_negative(x) & (x == np.floor(x)), "a whole number, not negative", ""),
]
Vector = Annotated[Any, FINITE._replace(axes=("D",))]
