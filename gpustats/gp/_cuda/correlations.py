"""Writing a traced correlation as CUDA. kernels/gp/covariances.cuh says how the kernels use it.

Three things keep float32 right. Points are added, subtracted and compared as they are stored, and
only then rounded. What leads up to a sine or a cosine is computed in float64. So is whatever
depends on the hyperparameters alone, once.
"""

import math

from gpustats._compiler.operations import OPERATIONS, TypeRule
from gpustats._compiler.source import Writer, block, literal
from gpustats._compiler.tape import REDUCTIONS, Kind
from gpustats.gp._correlation import Correlation

_WAVES = {"sin": 0, "cos": 1}  # their places in the result of sine_and_cosine
# About how many instructions each takes, where that is not 1, or 16 for a function.
_COSTS = {"exp": 2, "capped": 0, "sqrt": 8, "divide": 8, "log1p": 24, "sin": 28, "cos": 28}
_PAIR = "const Point& a, const Point& b, bool same"


def source_of(correlation: Correlation, name: str) -> str:
    """A struct of that name, which is a template on Stored, Real and Columns."""
    writer = _CorrelationWriter(correlation)
    methods = [
        block(f"template <typename Point>\n__device__ Real {signature} const", body)
        for signature, body in (
            (f"value({_PAIR})", writer.value()),
            (f"add_gradient({_PAIR}, Real weight, Real* sums)", writer.gradient()),
            (f"slope({_PAIR}, int column)", writer.slope()),
        )
    ]
    vectors = writer.vectors()
    members = [f"static constexpr int kSize = {correlation.size}, kCost = {writer.cost()};"]
    members += [f"{kind} own{start};" for start, kind in vectors.items()]
    members += [f"{kind} {field};" for kind, field in writer.fields]
    starts = ", ".join(f"own{start}(own + {start})" for start in vectors)
    heading = f"__device__ explicit {name}(const double* own)" + f" : {starts}" * bool(starts)
    members += [block(heading, writer.shared_lines()), *methods]
    template = "template <typename Stored, typename Real, typename Columns>\n"
    return block(f"{template}struct {name}", members, ";\n")


class _CorrelationWriter(Writer):
    def __init__(self, correlation: Correlation) -> None:
        super().__init__(correlation.tape)
        self._correlation, self._types = correlation, dict[int, str]()
        self._phases: set[int] = set()
        order = self.tape.needed_for([correlation.value, *correlation.gradient, correlation.slope])
        for index in reversed(order):
            if self.nodes[index].operation in _WAVES or index in self._phases:
                self._phases.update(self.nodes[index].arguments)
        for index in order:
            self._types[index] = self._find_type(index)

    def value(self) -> list[str]:
        value = self._correlation.value
        return [*self.varying_lines((value,)), f"return {self.use(value, 'Real')};"]

    def gradient(self) -> list[str]:
        correlation = self._correlation
        lines = self.varying_lines((correlation.value, *correlation.gradient))
        for start, own, index in zip(
            correlation.starts, correlation.inputs, correlation.gradient, strict=True
        ):
            if self.nodes[own.index].on_axis:
                lines.append(
                    self.loop((index,), f"sums[{start} + i] += {self.use(index, 'Real')};")
                )
            else:
                lines.append(f"sums[{start}] += {self.use(index, 'Real')};")
        return [*lines, f"return {self.use(correlation.value, 'Real')};"]

    def slope(self) -> list[str]:
        slope = self._correlation.slope
        choice = f"if (Columns::at(i) == column) along = {self.use(slope, 'Real')};"
        lines = self.varying_lines((slope,))
        return [*lines, "Real along = 0;", self.loop((slope,), choice), "return along;"]

    def vectors(self) -> dict[int, str]:
        """The type of each hyperparameter that has a number for every column, by its place."""
        length = self.tape.axis_length
        return {
            self.nodes[own.index].detail: f"Values<{self.type_of(own.index)}, {length}, double>"
            for own in self._correlation.inputs
            if self.nodes[own.index].on_axis
        }

    def cost(self) -> int:
        total = 0
        for node in (self.nodes[i] for i in self.tape.needed_for([self._correlation.value])):
            if node.varies and node.operation in OPERATIONS:
                is_function = OPERATIONS[node.operation].rule in (TypeRule.REAL, TypeRule.DOUBLE)
                cost = _COSTS.get(node.operation, 16 if is_function else 1)
                total += cost * (self.tape.axis_length if node.on_axis else 1)
        return max(total, 1)

    def type_of(self, index: int) -> str:
        return self._types.get(index) or self._find_type(index)

    def _find_type(self, index: int) -> str:
        node = self.nodes[index]
        if node.kind is Kind.TRUTH or not node.varies:
            return super().type_of(index)
        if node.operation in ("a", "b"):
            return "Stored"
        rule = OPERATIONS[node.operation].rule if node.operation in OPERATIONS else None
        if index in self._phases or rule is TypeRule.DOUBLE:
            return "double"
        keeps_type = node.operation in REDUCTIONS or rule in (TypeRule.SUM, TypeRule.WHOLE)
        return self._common_type(index) if keeps_type else "Real"

    def _common_type(self, index: int) -> str:
        numbers = [i for i in self.nodes[index].arguments if self.type_of(i) != "bool"]
        types = {self.type_of(i) for i in numbers if self.nodes[i].varies}
        if not types or "Real" in types:
            return "Real"
        return "Stored" if {*map(self.type_of, numbers)} == {"Stored"} else "double"

    def operand_type(self, index: int) -> str:
        node = self.nodes[index]
        if node.varies and OPERATIONS[node.operation].rule is TypeRule.COMPARISON:
            return self._common_type(index)
        return "double" if self.type_of(index) == "bool" else self.type_of(index)

    def expression(self, index: int) -> str:
        node, kind = self.nodes[index], self.type_of(index)
        if node.varies and node.operation == "exp":
            rate, x = self._as_multiple(node.arguments[0])
            factor = literal(rate / math.log(2), kind)
            return f"exp2_without_branches({factor} * {self.use(x, kind)})"
        if node.varies and node.operation in _WAVES:
            angle = self.use(node.arguments[0], "double")
            return f"sine_and_cosine<{kind}>({angle})[{_WAVES[node.operation]}]"
        return super().expression(index)

    def _as_multiple(self, index: int) -> tuple[float, int]:
        """A constant and a node whose product it is."""
        name, arguments = self.nodes[index][:2]
        if name == "multiply" and (factor := self.tape.value_of(arguments[0])) is not None:
            return factor, arguments[1]
        return (-1.0, arguments[0]) if name == "negative" else (1.0, index)

    def read(self, index: int) -> str:
        node = self.nodes[index]
        if node.operation == "own":
            return f"own{node.detail}[i]" if node.on_axis else f"own[{node.detail}]"
        return f"{node.operation}[Columns::at(i)]" if node.on_axis else node.operation
