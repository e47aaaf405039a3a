"""The record of a traced function: operations on single numbers, each after its inputs."""

import enum
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpustats.smc._tracing.operations import OPERATIONS, Rule

MAX_NODES = 50_000  # Keeps the sites of the draws within their 16 bits, and compiling bearable.


class Kind(enum.Enum):
    TRUTH = enum.auto()
    COUNT = enum.auto()  # held in float64 whatever the precision
    REAL = enum.auto()


class Node(NamedTuple):
    operation: str  # one of OPERATIONS, a draw, an input or "constant"
    arguments: tuple[int, ...]
    detail: Any  # a draw's word or site, an input's position, or a constant's value
    kind: Kind
    varies: bool  # from particle to particle


class Untraceable(TypeError):
    """The function did something with a traced value that only a real number allows."""


class Tape:
    """Records each distinct operation once. A value is the position of its node."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.complaint = ""  # the last, since NumPy replaces some errors with its own
        self._known: dict[Any, int] = {}

    def refuse(self, complaint: str) -> Untraceable:
        self.complaint = complaint
        return Untraceable(complaint)

    def add(self, node: Node) -> int:
        key = node.operation, node.arguments, repr(node.detail)
        if key not in self._known:
            if len(self.nodes) == MAX_NODES:
                raise self.refuse(f"A step may take at most {MAX_NODES} operations.")
            self._known[key] = len(self.nodes)
            self.nodes.append(node)
        return self._known[key]

    def constant(self, value: float) -> int:
        if isinstance(value, bool):
            return self.add(Node("constant", (), value, Kind.TRUTH, False))
        kind = Kind.COUNT if float(value).is_integer() else Kind.REAL
        return self.add(Node("constant", (), float(value), kind, False))

    def as_number(self, value: int) -> int:
        is_truth = self.nodes[value].kind is Kind.TRUTH
        return self._record("number", (value,)) if is_truth else value

    def as_truth(self, value: int) -> int:
        is_truth = self.nodes[value].kind is Kind.TRUTH
        return value if is_truth else self.apply("not_equal", value, self.constant(0))

    def apply(self, name: str, *arguments: int) -> int:
        if OPERATIONS[name].rule is Rule.LOGIC:
            return self._record(name, tuple(map(self.as_truth, arguments)))
        if name == "where":
            return self._where(self.as_truth(arguments[0]), *arguments[1:])
        arguments = tuple(map(self.as_number, arguments))
        simpler = self._simplify(name, *arguments)
        return self._record(name, arguments) if simpler is None else simpler

    def needed_for(self, results: Iterable[int]) -> list[int]:
        """The nodes on which the results depend, in order."""
        needed = set(results)
        for index in range(max(needed, default=-1), -1, -1):
            if index in needed:
                needed.update(self.nodes[index].arguments)
        return sorted(needed)

    def value_of(self, index: int) -> float | None:
        """If it is a constant."""
        node = self.nodes[index]
        return node.detail if node.operation == "constant" else None

    def _record(self, name: str, arguments: tuple[int, ...]) -> int:
        operation, nodes = OPERATIONS[name], [self.nodes[index] for index in arguments]
        if all(node.operation == "constant" for node in nodes):
            return self.constant(operation.evaluate(*[node.detail for node in nodes]).item())
        varies, reals = any(n.varies for n in nodes), [n for n in nodes if n.kind is Kind.REAL]
        if operation.rule in (Rule.COMPARISON, Rule.LOGIC):
            kind = Kind.TRUTH
        elif operation.rule is Rule.SUM and varies:
            kind = Kind.REAL if any(node.varies for node in reals) else Kind.COUNT
        elif operation.rule in (Rule.SUM, Rule.PRODUCT):
            kind = Kind.REAL if reals else Kind.COUNT
        else:
            kind = Kind.COUNT if operation.rule is Rule.WHOLE else Kind.REAL
        return self.add(Node(name, arguments, None, kind, varies))

    def _where(self, condition: int, yes: int, no: int) -> int:
        if (known := self.value_of(condition)) is not None:
            return yes if known else no
        result = self._record("where", (condition, self.as_number(yes), self.as_number(no)))
        are_truths = self.nodes[yes].kind is self.nodes[no].kind is Kind.TRUTH
        return self.as_truth(result) if are_truths else result

    def _simplify(self, name: str, a: int, b: int = -1, *_: int) -> int | None:
        """A cheaper or more accurate way to the same number, if there is one."""
        first, second = self.nodes[a], self.nodes[b]
        match name, self.value_of(a), self.value_of(b) if b >= 0 else None:
            case ("add" | "subtract", _, 0) | ("multiply" | "divide" | "power", _, 1):
                return a
            case ("add", 0, _) | ("multiply", 1, _):
                return b
            case ("multiply", 0, None) | ("multiply", None, 0):
                return self.constant(0)
            case "divide", None, float(by) if first.kind is Kind.REAL and math.frexp(by)[0] == 0.5:
                return self.apply("multiply", a, self.constant(1 / by))
            case "power", None, 2 | 3 | 4 as exponent:
                return self.apply("multiply", a, self.apply(name, a, self.constant(exponent - 1)))
            case "power", None, 0.5:
                return self.apply("sqrt", a)
            case "subtract", 1, _ if second.operation == "exp":
                return self.apply("negative", self.apply("expm1", *second.arguments))
            case "subtract", _, 1 if first.operation == "exp":
                return self.apply("expm1", *first.arguments)
            case "divide", 1, _ if second.operation == "exp":
                return self.apply("exp", self.apply("negative", *second.arguments))
            case "log", _, _ if first.operation == "exp":
                return first.arguments[0]
            case "log", _, _ if first.operation in ("add", "subtract"):
                left, right = first.arguments
                if first.operation == "add" and self.value_of(right) == 1:
                    return self.apply("log1p", left)
                if self.value_of(left) == 1:
                    flip = first.operation == "subtract"
                    return self.apply("log1p", self.apply("negative", right) if flip else right)
        return None
