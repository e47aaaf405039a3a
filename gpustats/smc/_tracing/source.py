"""Writing a Program as CUDA. kernels/smc/traced.cuh says how the kernels use it."""

import functools
import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpustats.smc._samplers import SAMPLERS
from gpustats.smc._tracing.operations import OPERATIONS, Rule
from gpustats.smc._tracing.tape import Kind, Node, Tape

if TYPE_CHECKING:
    from gpustats.smc._tracing.program import Program

STANDARD = ("uniform", "exponential", "normal")
DRAWS = (*STANDARD, *SAMPLERS)

# A step of up to this many operations for a particle is repeated inline for each of a thread's.
_LIGHT_UP_TO = 120
_CHEAP = {"exp", "log", "sqrt", "divide"}
_HEAVY_COST = 15  # of other functions

_WIDEST_FIRST = ["double", "Real", "bool"]


@dataclass(frozen=True, eq=False)
class Stage:
    tape: Tape
    results: tuple[int, ...]

    @functools.cached_property
    def order(self) -> list[int]:
        return self.tape.needed_for(self.results)

    def nodes(self) -> list[Node]:
        return [self.tape.nodes[index] for index in self.results]


def write(program: "Program") -> tuple[str, list[str]]:
    """The code, and the types of the fields of its struct Advance."""
    draws, size = "const ParticleDraws& draws", program.state_size
    initial, advance, simulate = (
        _Writer(program, stage) for stage in (program.initial, program.advance, program.simulate)
    )
    observed = [
        f"observed[{e}] = {simulate.use(index, 'double')};"
        for e, index in enumerate(program.simulate.results[size:])
    ]
    structs = [
        initial.struct("Initial", f"void operator()(Real* state, {draws})", initial.stores()),
        advance.struct(
            "Advance", f"Real operator()(Real* state, {draws})", advance.stores_and_return()
        ),
        simulate.struct(
            "Simulate",
            f"void operator()(Real* state, double* observed, {draws})",
            observed + simulate.stores(),
        ),
    ]
    if program.density:
        density = _Writer(program, program.density)
        signature = "Real operator()(const Real* next, const Real* state)"
        ending = [f"return {density.use(program.density.results[0], 'Real')};"]
        structs.append(density.struct("Density", signature, ending))
    header = [
        "using Real = Precision;",
        f"static constexpr int kEntries = {size}, kCounts = {len(program.counts)};",
        f"static constexpr int kAngles = {len(program.angles)};",
        f"static constexpr int kParameters = {len(program.parameters)};",
        f"static constexpr int kColumns = {len(program.covariates) + program.observation_size};",
        f"static constexpr bool kLight = {str(program.is_light).lower()};",
    ]
    body = "\n\n".join(["\n".join(header), *structs])
    return "template <typename Precision>\n" + _block(
        "struct Functions", [body]
    ) + ";\n", advance.fields


def is_light(stage: Stage) -> bool:
    total = 0
    for node in (stage.tape.nodes[index] for index in stage.order):
        operation = OPERATIONS.get(node.operation)
        if node.operation in SAMPLERS:
            return False
        heavy = operation and operation.rule is Rule.REAL
        weight = 4 if node.operation in (*_CHEAP, *STANDARD) else _HEAVY_COST if heavy else 1
        total += node.varies * weight
    return total <= _LIGHT_UP_TO


def _block(heading: str, lines: list[str]) -> str:
    return f"{heading} {{\n" + textwrap.indent("\n".join([*lines, ""]), "  ") + "}"


def _type_of(node: Node) -> str:
    if node.kind is Kind.TRUTH:
        return "bool"
    return "Real" if node.varies and node.kind is Kind.REAL else "double"


def _literal(value: float, wanted: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if math.isnan(value):
        return f"not_a_number<{wanted}>()"
    if math.isinf(value):
        return f"infinity<{wanted}>()" if value > 0 else f"(-infinity<{wanted}>())"
    return f"Real({value!r})" if wanted == "Real" else f"({value!r})" if value < 0 else repr(value)


class _Writer:
    """Writes one stage. Node i is v{i}. What `prepare` hands over is in fields named s{i}."""

    def __init__(self, program: "Program", stage: Stage) -> None:
        self.program, self.stage, self.nodes = program, stage, stage.tape.nodes
        self._handed: dict[str, tuple[str, int]] = {}
        self._declared: set[str] = set()

    @property
    def fields(self) -> list[str]:
        """The types of the struct's fields, in order."""
        return sorted((kind for kind, _ in self._handed.values()), key=_WIDEST_FIRST.index)

    def use(self, index: int, wanted: str, per_particle: bool = True) -> str:
        node = self.nodes[index]
        if node.operation == "constant":
            return _literal(node.detail, wanted)
        if per_particle and not node.varies:
            name = f"s{index}" + "_exact" * (wanted == "double")
            self._handed[name] = wanted, index
            return name
        return f"v{index}" if _type_of(node) == wanted else f"{wanted}(v{index})"

    def stores(self) -> list[str]:
        units = [
            f"store_unit<Functions>(state, {d}, {i});"
            for i, (d, _) in enumerate(self.program.angles)
        ]
        return [
            f"store_count(state, {d}, {self._low(d)}, {self.use(index, 'double')});"
            if d in self.program.counts
            else f"state[{d}] = {self.use(index, 'Real')};"
            for d, index in enumerate(self.stage.results[: self.program.state_size])
        ] + units

    def stores_and_return(self) -> list[str]:
        return [*self.stores(), f"return {self.use(self.stage.results[-1], 'Real')};"]

    def struct(self, name: str, signature: str, ending: list[str]) -> str:
        lines: dict[bool, list[str]] = {False: [], True: []}
        for index in self.stage.order:
            lines[self.nodes[index].varies] += self._lines(index)
        handed = sorted(self._handed.items(), key=lambda item: _WIDEST_FIRST.index(item[1][0]))
        lines[False] += [f"{field} = {self.use(i, kind, False)};" for field, (kind, i) in handed]
        prepare = "__device__ void prepare(const double* parameters, const double* data, double t)"
        parts = [f"{kind} {field};" for field, (kind, _) in handed]
        parts += [_block(prepare, lines[False])]
        parts += [_block(f"__device__ {signature} const", lines[True] + ending)]
        return _block(f"struct alignas(8) {name}", parts) + ";"

    def _low(self, d: int) -> int:
        return self.program.state_size + self.program.counts.index(d)

    def _lines(self, index: int) -> Iterator[str]:
        node, remark = self.nodes[index], None
        name, at = node.operation, node.detail
        if name == "constant":
            return
        if name in STANDARD:
            yield from self._declare("Words", f"words{at // 4}", f"draws.words({at // 4})")
            value = f"{name}<Real>(words{at // 4}[{at % 4}])"
            if name == "normal":
                yield from self._declare(
                    "auto", f"normals{at // 4}", f"normals<Real>(words{at // 4})"
                )
                value = f"normals{at // 4}[{at % 4}]"
        elif name in SAMPLERS:
            wanted = ["double", "Real"][-len(node.arguments) :]
            value = f"draw_{name}({', '.join(map(self.use, node.arguments, wanted))}, draws, {at})"
        elif name in ("state", "next"):
            exact = node.kind is Kind.COUNT
            value = f"load_count({name}, {at}, {self._low(at)})" if exact else f"{name}[{at}]"
            remark = self.program.state_names and self.program.state_names[at]
        elif name == "parameter":
            value, remark = f"parameters[{at}]", self.program.parameters[at]
        elif name == "datum":
            value = f"data[{at}]"
            remark = dict(enumerate(self.program.covariates)).get(at, "observed")
        else:
            value = "t" if name == "time" else self._operation(node)
        yield f"const {_type_of(node)} v{index} = {value};" + (f"  // {remark}" if remark else "")

    def _declare(self, kind: str, name: str, value: str) -> Iterator[str]:
        if name not in self._declared:
            self._declared.add(name)
            yield f"const {kind} {name} = {value};"

    def _operation(self, node: Node) -> str:
        operation = OPERATIONS[node.operation]
        types = [_type_of(self.nodes[i]) for i in node.arguments]
        common = _type_of(node)
        if operation.rule in (Rule.COMPARISON, Rule.WHOLE):
            common = "Real" if "Real" in types else "double"
        wanted = ["bool" if own == "bool" else common for own in types]
        pairs = zip(node.arguments, wanted, strict=True)
        return operation.spelling.format(*[self.use(i, kind, node.varies) for i, kind in pairs])
