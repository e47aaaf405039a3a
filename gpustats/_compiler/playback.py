"""Computing the nodes of a tape in NumPy, over arrays."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gpustats._compiler.operations import OPERATIONS
from gpustats._compiler.tape import Node, Tape
from gpustats._runtime import pieces

# An input's values. One on the axis is asked for a span of places, and puts them on a new first
# axis, before as many others as any input has.
Reader = Callable[[Node, slice | None], Any]

_ENTRIES_AT_ONCE = 2**14  # of an array that holds several places of the axis
_EVALUATE = {name: operation.evaluate for name, operation in OPERATIONS.items()}


class Playback:
    """Computes nodes when they are asked for, and keeps those that are not on the axis.

    `shape` is that to which the inputs broadcast. `values` are nodes that are known already.
    """

    def __init__(
        self, tape: Tape, read: Reader, shape: tuple[int, ...], values: dict[int, Any] | None = None
    ) -> None:
        self._tape, self._read, self._shape = tape, read, shape
        self.values = dict(values or {})

    def given(self, values: dict[int, Any]) -> "Playback":
        """One that goes on from here, with some more inputs."""
        return Playback(self._tape, self._read, self._shape, self.values | values)

    def __getitem__(self, index: int) -> Any:
        self._catch_up((index,))
        return self.values[index]

    def along(self, results: tuple[int, ...]) -> Iterator[tuple[slice, list[Any]]]:
        """Spans of the axis, each with the values of the results there."""
        self._catch_up(results)
        return ((span, self._at(results, span)) for span in self._spans())

    def _spans(self) -> Iterator[slice]:
        size = 1
        for length in self._shape:
            size *= length or 1
        return pieces.spans(self._tape.axis_length, _ENTRIES_AT_ONCE // size)

    def _catch_up(self, results: tuple[int, ...]) -> None:
        nodes, values = self._tape.nodes, self.values
        for index in self._tape.outside_loops(results):
            if index in values:
                continue
            name, arguments, detail = (node := nodes[index])[:3]
            if name in _EVALUATE:
                values[index] = _EVALUATE[name](*[values[used] for used in arguments])
            elif name == "constant":
                values[index] = np.array(detail)[()]
            elif name == "entry":
                values[index] = self._at(arguments, slice(detail, detail + 1))[0][0]
            elif name == "sum":
                parts = (self._at(arguments, span)[0] for span in self._spans())
                totals = (part[0] if len(part) == 1 else part.sum(axis=0) for part in parts)
                values[index] = sum(totals, next(totals))
            else:
                values[index] = self._read(node, None)

    def _at(self, results: tuple[int, ...], span: slice) -> list[Any]:
        nodes, values = self._tape.nodes, self.values.copy()
        for index in self._tape.inside_loop(results):
            name, arguments = (node := nodes[index])[:2]
            if name in _EVALUATE:
                values[index] = _EVALUATE[name](*[values[used] for used in arguments])
            elif name == "place":
                places = np.arange(span.start, span.stop, dtype=float)
                values[index] = places.reshape(-1, *[1] * len(self._shape))
            else:
                values[index] = self._read(node, span)
        return [values[index] for index in results]
