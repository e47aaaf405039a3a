"""Checks of arguments, and reports of numerical failure, worded alike for every family.

Values are examined on the host. CuPy takes seconds to compile a reduction such as `any`, which
would make the first call that warns many times slower than one that does not.
"""

import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gpustats._runtime import keys, pieces, share
from gpustats._runtime.arrays import (
    Array,
    ArrayLike,
    Shape,
    as_array,
    as_parameter,
    offers_gpu_memory,
    to_host,
)
from gpustats._runtime.errors import NumericalError, is_silenced, warn
from gpustats._runtime.labels import naming

# Leaves room for probabilities and covariances that were once rounded to float32.
ROUNDING_TOLERANCE = 1e-5
_MEMBERS_NAMED, _MOST_SETTINGS = 8, 10**6


def first_index(mask: np.ndarray | np.bool) -> tuple[int, ...] | None:
    """Where `mask` is first true, or None."""
    if not np.count_nonzero(mask):
        return None
    return tuple(int(i) for i in np.unravel_index(int(mask.argmax()), mask.shape))


def entry(name: str, index: tuple[int, ...]) -> str:
    """A row is numbered as it was in the user's table."""
    if index and (table := naming.get()) and name in table.orders:
        index = int(table.orders[name][index[0]]), *index[1:]
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def reject(bad: np.ndarray, values: np.ndarray, name: str, remedy: str) -> None:
    """Raise ValueError for the first entry of `values` that is marked `bad`."""
    index = first_index(bad)
    if index is not None:
        raise ValueError(f"{entry(name, index)} is {values[index].item()}; {remedy}")


def screen(
    values: Array, is_bad: Callable[[np.ndarray], np.ndarray], name: str, remedy: str
) -> None:
    """`reject` for data that may be large or on a GPU, which is read a piece at a time."""
    size = pieces.CPU_PIECE_BYTES // values.dtype.itemsize
    if values.size <= size or not values.ndim:
        values = to_host(values)
        reject(is_bad(values), values, name, remedy)
        return
    for box in pieces.boxes(values.shape, size):
        piece = to_host(values[box])
        if found := first_index(is_bad(piece)):
            index = tuple(span.start + i for span, i in zip(box, found, strict=True))
            raise ValueError(f"{entry(name, index)} is {piece[found].item()}; {remedy}")


def require_finite(
    values: Array, name: str, dtype: np.dtype | None = None, *, missing: bool = False
) -> None:
    """Refuse infinities, NaN unless it means `missing`, and numbers too large for `dtype`."""
    if values.dtype.kind != "f":
        return
    if missing:
        screen(values, np.isinf, name, "it must be finite, or NaN if it is missing.")
    else:
        screen(values, lambda v: ~np.isfinite(v), name, "it must be finite.")
    if dtype is not None and dtype.itemsize < values.dtype.itemsize:
        largest, remedy = np.finfo(dtype).max, f"that is too large for {dtype}. Rescale the data."
        screen(values, lambda v: abs(v) > largest, name, remedy)


def require_logits(logits: Array, name: str) -> None:
    logits = to_host(logits)
    reject(~(logits < math.inf), logits, name, "a logit must be finite or -inf.")
    index = first_index(np.isneginf(logits).all(axis=-1))
    if index is not None:
        raise ValueError(f"{entry(name, index)} is -inf throughout; one logit must be finite.")


def finite_parameter(value: ArrayLike, name: str, *axes: str) -> np.ndarray:
    """A finite float64 copy of `value`, which must end in the named, non-empty axes."""
    array = as_parameter(value, name)
    require_axes(array, name, *axes)
    require_finite(array, name)
    return array


def require_axes(array: Array, name: str, *axes: str) -> None:
    if array.ndim < len(axes) or 0 in array.shape[array.ndim - len(axes) :]:
        raise ValueError(
            f"{name} has shape {array.shape}; it must be (..., {', '.join(axes)}), "
            "and the named axes cannot be empty."
        )


def require_trailing(array: Array, name: str, sizes: tuple[int, ...], reason: str) -> None:
    if array.shape[-len(sizes) :] != sizes:
        expected = ", ".join(map(str, sizes))
        raise ValueError(f"{name} has shape {array.shape}; it must be (..., {expected}) {reason}.")


def require_type(value: object, name: str, kind: Any, label: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is of type {type(value).__name__}; pass {label}.")


def require_choice(value: object, name: str, *choices: str) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be {' or '.join(map(repr, choices))}.")


def as_integer(value: Any, name: str, low: int, high: float = math.inf) -> int:
    if type(value) is not int:
        value = _as_python(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; it must be an integer.")
    return int(_in_range(operator.index(value), name, low, high))


def as_shape(size: Any) -> Shape:
    """The argument `size`, which is one length or several."""
    return tuple(as_integer(n, "size", 0) for n in as_list(size))


def as_list(value: Any) -> list[Any]:
    """The items of an argument that takes one setting or several."""
    value = _as_python(value)
    if isinstance(value, range) and value[_MOST_SETTINGS:]:
        raise ValueError(f"{value} is too long; a setting has at most {_MOST_SETTINGS:,} items.")
    return list(value) if np.iterable(value) and not isinstance(value, str) else [value]


def _as_python(value: Any) -> Any:
    """Settings are often worked out with arrays, as in `labels.max() + 1`."""
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.kind in "fiu" else value[()]
    if offers_gpu_memory(value):
        return to_host(as_array(value, "A setting")).tolist()
    return value


def as_number(value: Any, name: str, low: float, high: float = math.inf) -> float:
    if type(value) not in (float, int) and not isinstance(value := _as_python(value), numbers.Real):
        raise TypeError(f"{name} is {value!r}; it must be a number.")
    return _in_range(float(value), name, low, high)


def _in_range(value: float, name: str, low: float, high: float) -> float:
    if not low <= value <= high or value == math.inf:
        bounds = f"finite and at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} is {value}; it must be {bounds}.")
    return value


def for_members(mask: np.ndarray) -> str:
    """' for members 2, 5' from a mask over the batch axes; nothing if there is no batch."""
    if mask.ndim == 0:
        return ""
    found = np.transpose(np.unravel_index(np.flatnonzero(mask), mask.shape))
    found[:, 0] += own.start if (own := share.current()) else 0
    names = [str(i[0] if len(i) == 1 else tuple(i)) for i in found[:_MEMBERS_NAMED].tolist()]
    if (table := naming.get()) and table.keys is not None and table.keys.shape == mask.shape:
        names = [keys.spelled(key) for key in table.keys[mask][:_MEMBERS_NAMED]]
    more = f" and {len(found) - len(names)} more" if len(found) > len(names) else ""
    return f" for member{'s' * (len(found) > 1)} {', '.join(names)}{more}"


def besides_unusable(failed: np.ndarray, unusable: np.ndarray | np.bool, what: str) -> np.ndarray:
    """Warns of the members whose data could not be fitted. Returns the failures left to report,
    which are all of them if there is no result."""
    if not np.count_nonzero(unusable) or (failed.all() and not share.current()):
        return failed
    unusable = np.reshape(unusable, failed.shape)
    report_failures(unusable, what, "The other members are not affected.")
    return failed & ~unusable


def report_failures(failed: np.ndarray, what: str, remedy: str) -> None:
    """Warn once about the members marked `failed`, or raise if that is all of them."""
    if not np.count_nonzero(failed) or is_silenced.get():
        return
    if failed.all():
        message = f"{what}{' for every member' * (failed.ndim > 0)}. {remedy}"
        if (own := share.current()) is None:
            raise NumericalError(message)
        own.failure = message
    warn(f"{what}{for_members(failed)}, whose results are NaN. {remedy}")
