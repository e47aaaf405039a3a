"""Records and constants that Python shares with the kernels. Each is declared once, in Python.

A kernel file includes one by its Python name, as in ``#include "gpustats.hmm._records:TASK"``. What
is pasted there follows from the object: a struct's fields, an enum's names, one constant, or the
constants of a class that has fractions among them.
"""

import functools
import pkgutil
import typing
from typing import Any

import numpy as np

_C_TYPES = {np.dtype(np.int64): "Index", np.dtype(np.float64): "double"}


def record(**fields: type) -> np.dtype:
    """The dtype of a struct, from `int` or `float` for each of its fields."""
    return np.dtype(
        [(name, np.float64 if own is float else np.int64) for name, own in fields.items()]
    )


def _dtype_of(kind: Any) -> np.dtype:
    return kind if isinstance(kind, np.dtype) else record(**typing.get_type_hints(kind))


class _Struct(np.ndarray):
    """CuPy reads the address from this dictionary at each launch. NumPy would build it anew, which
    takes nearly as long as an empty launch."""

    @functools.cached_property
    def __array_interface__(self) -> dict[str, Any]:
        return super().__array_interface__


@functools.lru_cache(maxsize=256)
def by_value(kind: Any, *fields: float) -> np.ndarray:
    """The read-only argument for a struct. `kind` is its dtype, or a named tuple of numbers."""
    dtype = _dtype_of(kind)
    return np.frombuffer(np.array(fields, dtype).tobytes(), f"V{dtype.itemsize}").view(_Struct)


def declaration(path: str) -> str:
    """The CUDA for the object at "module:name", on one line."""
    found, name = pkgutil.resolve_name(path), path.rpartition(":")[2]
    if isinstance(found, int | float):
        return _constant(name, found)
    if isinstance(found, np.dtype) or hasattr(found, "_fields"):
        dtype = _dtype_of(found)
        return " ".join(f"{_C_TYPES[dtype[field]]} {field};" for field in dtype.names or ())
    numbers = {key: getattr(found, key) for key in dir(found) if key.isupper()}
    if any(isinstance(n, float) for n in numbers.values()):
        return " ".join(f"static {_constant(*pair)}" for pair in numbers.items())
    return " ".join(f"{_camel(k)} = {int(n)}," for k, n in numbers.items() if isinstance(n, int))


def _constant(name: str, value: float) -> str:
    return f"constexpr {'int' if isinstance(value, int) else 'double'} {_camel(name)} = {value!r};"


def _camel(name: str) -> str:
    return "k" + name.title().replace("_", "")
