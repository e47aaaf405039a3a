"""How the arguments of a general model are cut along a Dask batch."""

import numpy as np

from gpustats._latent.fitting import SIZE, count_categories, families_of
from gpustats._runtime import chunks
from gpustats._runtime.spreading import Arguments, Axes
from gpustats.distributions import Categorical, Family


def axes_of(arguments: Arguments, data: str) -> Axes:
    """Those of whatever goes with the rows of the argument `data`."""
    names = "predictors", "weight_predictors", "transition_predictors"
    axes = dict.fromkeys(names, "NP") | {"future_predictors": "HP"}
    n_axes = max(np.ndim(arguments[data]), 2)
    for name in "trials", "offset", "point_noise":
        if arguments.get(name) is not None and (own := np.ndim(arguments[name])):
            axes[name] = "NDE"[: max(own - n_axes + 2, 1)]
    return axes


def settle_categories(arguments: Arguments, data: str, name: str) -> None:
    """A chunk may lack the last category, so they are counted in all the data."""
    value, lazy = arguments[name], chunks.as_dask(arguments[data])
    families = families_of(value, name)
    if (
        lazy is None
        or arguments.get("init") is not None
        or not any(own.kinds == (Categorical,) and not own.held for own in families)
    ):
        return
    lazy = lazy[:, None] if lazy.ndim == 1 else lazy
    largest = np.nanmax(lazy, axis=tuple(range(lazy.ndim - 1))).compute()
    families = families if isinstance(value, tuple | list) else families * len(largest)
    if len(families) == len(largest):
        settled = tuple(
            Family(own.kinds, {SIZE: count_categories(top, data)})
            if own.kinds == (Categorical,) and not own.held
            else own
            for own, top in zip(families, largest, strict=True)
        )
        arguments[name] = (
            settled if isinstance(value, tuple | list) or len(settled) > 1 else settled[0]
        )
