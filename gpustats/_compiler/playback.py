"""Computing the nodes of a tape in NumPy, over arrays."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpustats._compiler.operations import OPERATIONS
from gpustats._compiler.tape import Node, Tape
from gpustats._runtime import pieces

# An input's values. One on the axis is asked for a span of places, and puts them on a new first
# axis, before as many others as any input has.
Reader = Callable[[Node, slice | None], Any]

_ENTRIES_AT_ONCE = 2**14  # of an array that holds several places of the axis
_WORTH_OVERWRITING = 2**11  # entries


class _Step(NamedTuple):
    result: int
    node: Node
    evaluate: Callable[..., Any] | None
    finished: tuple[int, ...]  # the nodes that nothing needs after this one
    spare: int | None  # one of those, whose array the result may overwrite


@functools.lru_cache(maxsize=1024)
def _steps(
    tape: Tape,
    results: tuple[int, ...],
    later: tuple[int, ...],
    known: frozenset[int],
    in_loop: bool,
) -> list[_Step]:
    """What to compute for the results. Whatever the `later` ones will need of it is kept."""
    nodes, needed = tape.nodes, tape.needed_for(results, known)
    order = tape.inside_loop(results) if in_loop else [i for i in needed if not nodes[i].on_axis]
    others = {*needed, *tape.needed_for(later, known)} - {*order}
    kept = {*results, *later, *(used for index in others for used in nodes[index].arguments)}
    last_use = {used: index for index in order for used in nodes[index].arguments}
    steps, overwritable = [], set[int]()
    for index in order:
        node = nodes[index]
        evaluate = OPERATIONS[node.operation].evaluate if node.operation in OPERATIONS else None
        finished = tuple({i for i in node.arguments if last_use[i] == index} & {*order} - kept)
        spare = None
        if not isinstance(evaluate, np.ufunc):  # Its result may be one of its arguments.
            overwritable -= {*node.arguments}
        elif node.kind.name != "TRUTH":
            spare = next((used for used in finished if used in overwritable), None)
            overwritable.add(index)
        steps.append(_Step(index, node, evaluate, finished, spare))
    return steps


class Playback:
    """Computes nodes when they are asked for. It keeps only what the `later` ones will need.

    `shape` is that to which the inputs broadcast. `values` are nodes that are known already.
    """

    def __init__(
        self,
        tape: Tape,
        read: Reader,
        shape: tuple[int, ...],
        values: dict[int, Any] | None = None,
        later: tuple[int, ...] = (),
    ) -> None:
        self._tape, self._read, self._shape, self._later = tape, read, shape, later
        self._values, self._size = dict(values or {}), math.prod(shape)

    def given(self, values: dict[int, Any]) -> "Playback":
        """One that goes on from here, with some more inputs."""
        return Playback(self._tape, self._read, self._shape, self._values | values, self._later)

    def __getitem__(self, index: int) -> Any:
        return self._compute((index,), self._values, None)[index]

    def of(self, results: tuple[int, ...]) -> list[Any]:
        """Many results at once, none of which is on the axis."""
        values = self._compute(results, self._values, None)
        return [values[index] for index in results]

    def at(self, index: int, place: int) -> Any:
        """A node's value at one place of the axis."""
        self._compute((index,), self._values, None)
        if not self._tape.nodes[index].on_axis:
            return self._values[index]
        return self._in_span((index,), slice(place, place + 1))[0][0]

    def along(self, results: tuple[int, ...]) -> Iterator[list[Any]]:
        """The values of the results, for one span of the axis after another."""
        self._compute(results, self._values, None)
        return (self._in_span(results, span) for span in self._spans())

    def _spans(self) -> Iterator[slice]:
        return pieces.spans(self._tape.axis_length, _ENTRIES_AT_ONCE // (self._size or 1))

    def _in_span(self, results: tuple[int, ...], span: slice) -> list[Any]:
        values = self._compute(results, self._values.copy(), span)
        return [values[index] for index in results]

    def _compute(
        self, results: tuple[int, ...], values: dict[int, Any], span: slice | None
    ) -> dict[int, Any]:
        later, large = self._later if span is None else (), self._size >= _WORTH_OVERWRITING
        steps = _steps(self._tape, results, later, frozenset(values), span is not None)
        for index, node, evaluate, finished, spare in steps:
            if evaluate is None:
                values[index] = self._leaf(node, span)
            else:
                arguments = [values[used] for used in node.arguments]
                if large and spare is not None and _can_hold(values[spare], arguments):
                    values[index] = evaluate(*arguments, out=values[spare])
                else:
                    values[index] = evaluate(*arguments)
            for used in finished:
                del values[used]
        return values

    def _leaf(self, node: Node, span: slice | None) -> Any:
        """A node that is no operation."""
        match node.operation, span:
            case "constant", _:
                return np.array(node.detail)[()]
            case "place", slice(start=start, stop=stop):
                return np.arange(start, stop, dtype=float).reshape(-1, *[1] * len(self._shape))
            case "entry", _:
                return self._in_span(node.arguments, slice(node.detail, node.detail + 1))[0][0]
            case "sum", _:
                parts = (self._in_span(node.arguments, own)[0] for own in self._spans())
                totals = (part[0] if len(part) == 1 else part.sum(axis=0) for part in parts)
                return sum(totals, next(totals))
        return self._read(node, span)


def _can_hold(array: Any, arguments: list[Any]) -> bool:
    return array.ndim > 0 and np.broadcast(*arguments).shape == array.shape
