"""The record of a traced function: operations on single numbers, each after its inputs."""

import enum
import functools
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from gpustats._compiler import rewrites
from gpustats._compiler.operations import OPERATIONS, TypeRule

MAX_NODES = 50_000  # Keeps the sites of the draws within their 16 bits, and compiling bearable.
REDUCTIONS = "sum", "entry"  # They make one number of a value that is on the axis.


class Kind(enum.Enum):
    TRUTH = enum.auto()
    COUNT = enum.auto()  # held in float64 whatever the precision
    REAL = enum.auto()


class Node(NamedTuple):
    operation: str  # one of OPERATIONS or REDUCTIONS, "constant", or the name of a draw or an input
    arguments: tuple[int, ...]
    detail: Any  # a draw's word or site, an input's or an entry's position, or a constant's value
    kind: Kind
    varies: bool  # whether it differs from one particle, or one pair of points, to the next
    on_axis: bool = False  # whether it stands for a number at each place of the tape's axis


class Untraceable(TypeError):
    """The function did something with a traced value that only a real number allows."""


class Tape:
    """Records each distinct operation once. A value is the position of its node.

    A tape may have one axis, such as the rows of a data set or the columns of a point. A vector
    along it takes one node however long it is, since all its entries are computed alike.
    """

    def __init__(self, axis_length: int = 0) -> None:
        self.nodes: list[Node] = []
        self.axis_length = axis_length
        self.complaint = ""  # the last, since NumPy replaces some errors with its own
        self._known: dict[Any, int] = {}

    @classmethod
    def after(cls, earlier: "Tape") -> Self:
        """One that goes on from that tape, and leaves it as it is."""
        tape = cls(earlier.axis_length)
        tape.nodes, tape._known = earlier.nodes.copy(), earlier._known.copy()
        return tape

    def refuse(self, complaint: str) -> Untraceable:
        self.complaint = complaint
        return Untraceable(complaint)

    def add(self, node: Node) -> int:
        key = node.operation, node.arguments, repr(node.detail)
        if key not in self._known:
            if len(self.nodes) == MAX_NODES:
                raise self.refuse(f"A function may take at most {MAX_NODES} operations.")
            self._known[key] = len(self.nodes)
            self.nodes.append(node)
        return self._known[key]

    def constant(self, value: float) -> int:
        if isinstance(value, bool):
            return self.add(Node("constant", (), value, Kind.TRUTH, False))
        kind = Kind.COUNT if float(value).is_integer() else Kind.REAL
        return self.add(Node("constant", (), float(value), kind, False))

    def place(self) -> int:
        """The vector 0, 1, ... along the axis."""
        return self.add(Node("place", (), None, Kind.COUNT, True, True))

    def as_number(self, value: int) -> int:
        is_truth = self.nodes[value].kind is Kind.TRUTH
        return self._record("number", (value,)) if is_truth else value

    def as_truth(self, value: int) -> int:
        is_truth = self.nodes[value].kind is Kind.TRUTH
        return value if is_truth else self.apply("not_equal", value, self.constant(0))

    def apply(self, name: str, *arguments: int) -> int:
        if OPERATIONS[name].rule is TypeRule.LOGIC:
            return self._record(name, tuple(map(self.as_truth, arguments)))
        if name == "where":
            return self._where(self.as_truth(arguments[0]), *arguments[1:])
        arguments = tuple(map(self.as_number, arguments))
        simpler = rewrites.simplify(self, name, *arguments)
        return self._record(name, arguments) if simpler is None else simpler

    def sum(self, value: int) -> int:
        """The sum over the axis. A value that is not on it counts at every place."""
        value = self.as_number(value)
        if not self.nodes[value].on_axis:
            return self.apply("multiply", value, self.constant(self.axis_length))
        return self.add(Node("sum", (value,), None, self.nodes[value].kind, True))

    def entry(self, vector: int, place: int) -> int:
        return self.add(Node("entry", (vector,), place, self.nodes[vector].kind, True))

    def table(self, entries: Sequence[int]) -> int | None:
        """What "look_up" indexes, if the entries are finite constants or evenly spaced inputs."""
        nodes = [self.nodes[index] for index in entries]
        if len({node.operation for node in nodes}) > 1 or nodes[0].arguments or nodes[0].varies:
            return None
        places, stride = [node.detail for node in nodes], None
        if nodes[0].operation != "constant":
            stride = places[1] - places[0]
            if any(place != places[0] + i * stride for i, place in enumerate(places)):
                return None
        elif not all(type(value) is float and abs(value) < float("inf") for value in places):
            return None
        return self.add(Node("table", tuple(entries), stride, Kind.REAL, False))

    def needed_for(self, results: Iterable[int], known: Container[int] = ()) -> list[int]:
        """The nodes on which the results depend, in order, short of those that are `known`."""
        needed = {index for index in results if index not in known}
        for index in range(max(needed, default=-1), -1, -1):
            if index in needed:
                needed.update(used for used in self.nodes[index].arguments if used not in known)
        return sorted(needed)

    def inside_loop(self, results: Iterable[int]) -> list[int]:
        """The nodes that one loop over the axis computes for the results, in order."""
        return self.needed_for(results, {i for i, n in enumerate(self.nodes) if not n.on_axis})

    def value_of(self, index: int) -> float | None:
        """Its value if it is a constant, and else None."""
        node = self.nodes[index]
        return node.detail if node.operation == "constant" else None

    def _record(self, name: str, arguments: tuple[int, ...]) -> int:
        operation, nodes = OPERATIONS[name], [self.nodes[index] for index in arguments]
        if all(node.operation == "constant" for node in nodes):
            return self.constant(operation.evaluate(*[node.detail for node in nodes]).item())
        varies, reals = any(n.varies for n in nodes), [n for n in nodes if n.kind is Kind.REAL]
        if operation.rule in (TypeRule.COMPARISON, TypeRule.LOGIC):
            kind = Kind.TRUTH
        elif operation.rule is TypeRule.SUM and varies:
            kind = Kind.REAL if any(node.varies for node in reals) else Kind.COUNT
        elif operation.rule in (TypeRule.SUM, TypeRule.PRODUCT):
            kind = Kind.REAL if reals else Kind.COUNT
        else:
            kind = Kind.COUNT if operation.rule in (TypeRule.WHOLE, TypeRule.DOUBLE) else Kind.REAL
        return self.add(Node(name, arguments, None, kind, varies, any(n.on_axis for n in nodes)))

    def _where(self, condition: int, yes: int, no: int) -> int:
        if (known := self.value_of(condition)) is not None:
            return yes if known else no
        result = self._record("where", (condition, self.as_number(yes), self.as_number(no)))
        are_truths = self.nodes[yes].kind is self.nodes[no].kind is Kind.TRUTH
        return self.as_truth(result) if are_truths else result


@dataclass(frozen=True, eq=False)
class Stage:
    """Some results on a tape, which a back end computes together."""

    tape: Tape
    results: tuple[int, ...]

    @functools.cached_property
    def order(self) -> list[int]:
        return self.tape.needed_for(self.results)

    def nodes(self) -> list[Node]:
        return [self.tape.nodes[index] for index in self.results]
