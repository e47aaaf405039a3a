"""The names and bounds that the user gives a fit."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gpustats._runtime.arrays import ArrayLike, Shape, as_parameter
from gpustats._runtime.dates import durations_in_days
from gpustats.gp.model import Covariance

Bounds = Mapping[str, tuple[ArrayLike, ArrayLike]]


def full_names(
    covariance: Covariance, names: str | Iterable[str], argument: str, *others: str
) -> list[str]:
    """The full names that these stand for."""
    known, found = [*covariance.hyperparameters, *others], []
    for name in [names] if isinstance(names, str) else names:
        matches = [full for full in known if name in (full, full.rpartition(".")[2])]
        if not matches:
            raise ValueError(f"{argument} names {name!r}; choose from {', '.join(known)}.")
        found += matches
    return found


def checked_ends(pair: Any, key: str, shape: Shape) -> np.ndarray:
    label, least = f"bounds[{key!r}]", -np.inf if key == "mean" else 0
    if not np.iterable(pair) or len(pair := tuple(pair)) != 2:
        raise ValueError(f"{label} is {pair!r}; pass (lower, upper).")
    pair = durations_in_days(pair, label)
    try:
        low, high = ends = np.stack([np.broadcast_to(as_parameter(e, label), shape) for e in pair])
    except ValueError:
        raise ValueError(f"{label} must broadcast to {shape}.") from None
    if not ((least <= low) & (low <= high) & (least < high) & (low < np.inf)).all():
        raise ValueError(f"{label} is {pair!r}; it must be in order, from {least} up.")
    return ends
