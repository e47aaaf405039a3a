"""The state as the model's functions hold it, and as the flat row of numbers that filters keep."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpustats._compiler.values import Traced, as_traced_array
from gpustats._compiler.variables import Variables

MAX_ENTRIES = 256

_NUMBERS = Traced | int | float | np.number | np.bool


class StateLayout:
    """Later functions get the state in the form in which `initial` returned it."""

    def __init__(self, state: Any) -> None:
        self._kind, fields = type(state), getattr(state, "_fields", None)
        shapes = [part.shape for part in _parts(state, "initial")]
        self._variables = Variables(
            dict(zip(fields or map(str, range(len(shapes))), shapes, strict=True))
        )
        self.size, self._fields = self._variables.size, fields
        self.names = self._variables.labels if fields else None
        if not 0 < self.size <= MAX_ENTRIES:
            raise ValueError(
                f"initial returned {self.size} numbers; a state has from 1 to {MAX_ENTRIES}."
            )

    def assemble(self, entries: Sequence[Any]) -> Any:
        parts = tuple(self._variables.traced(entries).values())
        if self._fields:
            return self._kind._make(parts)
        return parts if issubclass(self._kind, tuple | list) else parts[0]

    def flatten(self, state: Any, function: str) -> list[Any]:
        """The entries of a state that the named function returned."""
        parts, expected = _parts(state, function), list(self._variables.shapes.values())
        if (size := sum(part.size for part in parts)) != self.size:
            raise ValueError(f"{function} gave {size} numbers, but initial gave {self.size}.")
        if self._fields and getattr(state, "_fields", self._fields) != self._fields:
            raise ValueError(
                f"{function} gave the fields {state._fields}, but initial gave {self._fields}."
            )
        shapes = [part.shape for part in parts]
        if shapes != expected and shapes not in ([()] * size, [(size,)]):
            raise ValueError(f"{function} gave the shapes {shapes}, but initial gave {expected}.")
        return [entry for part in parts for entry in part.flat]


def _parts(state: Any, function: str) -> list[Any]:
    parts = [
        as_traced_array(part) for part in (state if isinstance(state, tuple | list) else [state])
    ]
    if not all(isinstance(entry, _NUMBERS) for part in parts for entry in part.flat):
        raise TypeError(
            f"{function} returned {state!r}; a state is a number, an array, or a tuple of those."
        )
    return parts
