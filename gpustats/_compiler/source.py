"""Writing the nodes of a tape as CUDA.

What does not vary is computed once, in float64, and handed to the rest in the fields of a struct.
"""

import math
import textwrap
from collections.abc import Iterable

from gpustats._compiler.operations import OPERATIONS, TypeRule
from gpustats._compiler.tape import REDUCTIONS, Kind, Tape

POINTER = "const double*"
_WIDEST_FIRST = [POINTER, "double", "Real", "bool"]


def block(heading: str, lines: Iterable[str], ending: str = "") -> str:
    return f"{heading} {{\n" + textwrap.indent("\n".join([*lines, ""]), "  ") + "}" + ending


def literal(value: float, wanted: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if math.isnan(value):
        return f"not_a_number<{wanted}>()"
    if math.isinf(value):
        return f"infinity<{wanted}>()" if value > 0 else f"(-infinity<{wanted}>())"
    if wanted == "double":
        return f"({value!r})" if value < 0 else repr(value)
    return f"{wanted}({value!r})"


class Writer:
    """Writes the functions of one struct. Node i is v{i}, and the field that hands it over s{i}.

    A family's subclass says how inputs are read. Write all the varying code first, since that
    decides which fields there are.
    """

    def __init__(self, tape: Tape) -> None:
        self.tape, self.nodes = tape, tape.nodes
        self._handed: dict[str, tuple[str, int]] = {}

    def read(self, index: int) -> str:
        """The expression for an input. On the axis, the place is `i`."""
        raise NotImplementedError

    def type_of(self, index: int) -> str:
        node = self.nodes[index]
        if node.kind is Kind.TRUTH:
            return "bool"
        if node.operation == "table":
            return POINTER
        return "Real" if node.varies and node.kind is Kind.REAL else "double"

    def use(self, index: int, wanted: str, varying: bool = True) -> str:
        """The node as that type, for code that varies or for the code that does not."""
        node = self.nodes[index]
        if node.operation == "constant":
            return literal(node.detail, wanted)
        if varying and not node.varies:
            name = f"s{index}" + "_exact" * (wanted == "double")
            self._handed[name] = wanted, index
            return name
        return f"v{index}" if self.type_of(index) == wanted else f"{wanted}(v{index})"

    @property
    def fields(self) -> list[tuple[str, str]]:
        """The type and name of each, in an order that leaves no padding between them."""
        pairs = [(kind, name) for name, (kind, _) in self._handed.items()]
        return sorted(pairs, key=lambda pair: _WIDEST_FIRST.index(pair[0]))

    def varying_lines(self, results: tuple[int, ...]) -> list[str]:
        """All that varies and is needed for the results, short of the last loop over the axis."""
        order = [i for i in self.tape.needed_for(results) if not self.nodes[i].on_axis]
        return [line for index in order if self.nodes[index].varies for line in self.lines(index)]

    def fixed_lines(self, results: tuple[int, ...]) -> list[str]:
        """All that is needed for results that do not vary."""
        order = [index for index in self.tape.needed_for(results) if self._is_written(index)]
        return [line for index in order for line in self.lines(index)]

    def shared_lines(self) -> list[str]:
        """The code that fills the fields."""
        handed = tuple(self._handed[name][1] for _, name in self.fields)
        return self.fixed_lines(handed) + [
            f"{name} = {self.use(index, kind, False)};"
            for (kind, name), index in zip(self.fields, handed, strict=True)
        ]

    def loop(self, results: tuple[int, ...], ending: str) -> str:
        """A loop over the axis that computes the results, and then has the line `ending`."""
        heading = f"for_each_place<{self.tape.axis_length}>([&](int i)"
        return block(heading, [*self._inside(results), ending], ");")

    def lines(self, index: int) -> list[str]:
        node, kind = self.nodes[index], self.type_of(index)
        if node.operation not in REDUCTIONS:
            return [f"{kind} const v{index} = {self.expression(index)};"]
        term = self.use(node.arguments[0], kind)
        if node.operation == "sum":
            adding = self.loop(node.arguments, f"v{index} += {term};")
            return [f"{kind} v{index} = 0;", adding]
        body = [*self._inside(node.arguments), f"return {term};"]
        return [block(f"{kind} const v{index} = [&](int i)", body, f"({node.detail});")]

    def expression(self, index: int) -> str:
        node = self.nodes[index]
        if node.operation == "place":
            return "i"
        if node.operation == "table":
            return "&" + self.read(node.arguments[0])
        if node.operation == "look_up":
            return self._look_up(index)
        if node.operation not in OPERATIONS:
            return self.read(index)
        common = self.operand_type(index)
        wanted = ["bool" if self.type_of(i) == "bool" else common for i in node.arguments]
        pairs = zip(node.arguments, wanted, strict=True)
        operands = [self.use(i, kind, node.varies) for i, kind in pairs]
        return OPERATIONS[node.operation].spelling.format(*operands)

    def operand_type(self, index: int) -> str:
        """The type in which an operation is carried out."""
        node = self.nodes[index]
        if OPERATIONS[node.operation].rule in (TypeRule.COMPARISON, TypeRule.WHOLE):
            return "Real" if "Real" in map(self.type_of, node.arguments) else "double"
        return self.type_of(index)

    def _inside(self, results: tuple[int, ...]) -> list[str]:
        return [line for index in self.tape.inside_loop(results) for line in self.lines(index)]

    def _is_written(self, index: int) -> bool:
        node = self.nodes[index]
        return node.operation != "constant" and (node.operation, node.detail) != ("table", None)

    def _look_up(self, index: int) -> str:
        node = self.nodes[index]
        table, place = (
            self.nodes[node.arguments[0]],
            self.use(node.arguments[1], "double", node.varies),
        )
        size = len(table.arguments)
        if table.detail is not None:
            first = self.use(node.arguments[0], POINTER, node.varies)
            return f"look_up({first}, {table.detail}, {size}, {place})"
        entries = ", ".join(repr(self.nodes[entry].detail) for entry in table.arguments)
        body = [f"static const double table[] = {{{entries}}};"]
        return block("[&]", [*body, f"return look_up(table, 1, {size}, {place});"], "()")
