"""Covariates: numbers, vectors or matrices that a model reads by name at each step."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from gpustats._runtime import checks, frames
from gpustats._runtime.arrays import (
    FLOAT64,
    Array,
    ArrayLike,
    Shape,
    as_array,
    is_on_gpu,
    namespace,
)
from gpustats._runtime.batch import broadcast_batches

Covariates = Mapping[str, ArrayLike] | None

_MOST_ENTRIES = 20_000  # Each takes a node of every tape.


def checked_shapes(shapes: Any, parameters: Any, covariates: tuple[str, ...]) -> dict[str, Shape]:
    """The shape of each parameter and covariate. `shapes` has those that are not numbers."""
    checks.require_type(parameters, "parameters", Mapping, "a dict of values by name")
    for name in (names := [*parameters, *covariates]):
        if not isinstance(name, str) or not name.isidentifier() or names.count(name) > 1:
            raise ValueError(
                f"{name!r} cannot name a parameter or covariate; use each Python name once."
            )
    shapes = {} if shapes is None else shapes
    checks.require_type(shapes, "shapes", Mapping, "a dict of shapes by name")
    for name in shapes:
        if name not in names:
            raise ValueError(f"shapes names {name!r}, which is no parameter or covariate.")
    found = {
        name: tuple(checks.as_integer(n, f"shapes[{name!r}]", 1) for n in checks.as_list(shape))
        for name, shape in shapes.items()
    }
    if (total := sum(map(math.prod, found.values()))) > _MOST_ENTRIES:
        raise ValueError(f"shapes has {total} entries in all; the limit is {_MOST_ENTRIES}.")
    return {name: found.get(name, ()) for name in names}


def _named(covariates: Any, name: str, argument: str = "covariates") -> Any:
    """One of them, from a dict or a data frame."""
    if frames.opened(covariates) is not None:
        return frames.series_of(frames.in_order(covariates, (name,), argument))[0].to_native()
    try:
        return covariates[name]
    except (KeyError, IndexError, TypeError):
        raise ValueError(f"The model needs {argument}={{{name!r}: its values}}.") from None


def narrow(arguments: dict[str, Any], names: Collection[str]) -> None:
    """Keeps only those of a call's covariates, which may be some columns of a whole table."""
    if names and (given := arguments.get("covariates")) is not None:
        arguments["covariates"] = {name: _named(given, name) for name in names}


def length_of(covariates: Any, shapes: Mapping[str, Shape]) -> int | None:
    """The number of rows that the first of them has, if there are any."""
    for name, shape in shapes.items():
        values = as_array(_named(covariates, name), f"covariates[{name!r}]")
        return values.shape[-1 - len(shape)] if values.ndim > len(shape) else 1
    return None


def columns_of(
    covariates: Any,
    shapes: Mapping[str, Shape],
    n_steps: int,
    argument: str = "covariates",
    per: str = "step",
    check: bool = True,
) -> dict[str, Array]:
    """Those that have these shapes, each as (..., T, its entries). `check` is of their values."""
    if not shapes and covariates is not None and len(covariates):
        raise ValueError(f"The model takes no {argument}; name them when you make it.")
    found = {}
    for name, shape in shapes.items():
        values = as_array(_named(covariates, name, argument), label := f"{argument}[{name!r}]")
        checks.require_trailing(values, label, (n_steps, *shape), f"to have a value for each {per}")
        if check:
            checks.require_finite(values, label)
        found[name] = values.reshape(*values.shape[: values.ndim - len(shape)], math.prod(shape))
    return found


def side_by_side(columns: Mapping[str, Array]) -> Array:
    """Named (..., T, some) arrays as one, in float64, on the GPU if any of them is."""
    arrays = list(columns.values())
    batch = broadcast_batches(**{name: own.shape[:-2] for name, own in columns.items()})
    xp = namespace(next(filter(is_on_gpu, arrays), arrays[0]))
    arrays = [xp.asarray(own.astype(FLOAT64)) for own in arrays]
    return xp.concatenate([xp.broadcast_to(a, batch + a.shape[-2:]) for a in arrays], axis=-1)
