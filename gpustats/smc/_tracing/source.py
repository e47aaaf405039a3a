"""Writing a model's stages as CUDA. kernels/smc/traced.cuh says how the kernels use them."""

from typing import NamedTuple

from gpustats._compiler.operations import OPERATIONS, TypeRule
from gpustats._compiler.source import Writer, block
from gpustats._compiler.tape import Kind, Stage
from gpustats.distributions._samplers import SAMPLERS
from gpustats.smc._records import Structure

STANDARD = ("uniform", "exponential", "normal")
DRAWS = (*STANDARD, *SAMPLERS)

# A step of up to this many operations for a particle is repeated inline for each of a thread's.
_LIGHT_UP_TO = 120
_CHEAP = {"exp", "log", "sqrt", "divide", "reciprocal", "look_up"}
_HEAVY_COST = 15  # of other functions


class Stages(NamedTuple):
    initial: Stage  # the first state
    advance: Stage  # the next state, then its log weight
    simulate: Stage  # the next state, then an observation of it
    density: Stage | None  # the log density of a move from "state" to "next"


def write(
    structure: Structure, stages: Stages, parameters: tuple[str, ...]
) -> tuple[str, list[str]]:
    """The code, and the types of the fields of its struct Advance."""
    draws, size = "const ParticleDraws& draws", structure.state_size
    initial, advance, simulate, density = (
        stage and _StageWriter(structure, stage, parameters) for stage in stages
    )
    assert initial and advance and simulate
    observed = [
        f"observed[{e}] = {simulate.use(index, 'double')};"
        for e, index in enumerate(stages.simulate.results[size:])
    ]
    structs = [
        initial.struct("Initial", f"void operator()(Real* state, {draws})", initial.stores()),
        advance.struct(
            "Advance",
            f"Real operator()(Real* state, {draws})",
            advance.stores() + advance.returns(),
        ),
        simulate.struct(
            "Simulate",
            f"void operator()(Real* state, double* observed, {draws})",
            observed + simulate.stores(),
        ),
    ]
    if density:
        signature = "Real operator()(const Real* next, const Real* state)"
        structs.append(density.struct("Density", signature, density.returns()))
    n_columns = structure.covariates.size + structure.observation_size
    header = [
        "using Real = Precision;",
        f"static constexpr int kEntries = {size}, kCounts = {len(structure.counts)};",
        f"static constexpr int kAngles = {len(structure.angles)};",
        f"static constexpr int kParameters = {len(parameters)};",
        f"static constexpr int kColumns = {n_columns};",
        f"static constexpr bool kLight = {str(is_light(stages.advance)).lower()};",
    ]
    body = "\n\n".join(["\n".join(header), *structs])
    code = "template <typename Precision>\n" + block("struct Functions", [body], ";\n")
    return code, [kind for kind, _ in advance.fields]


def is_light(stage: Stage) -> bool:
    total = 0
    for node in (stage.tape.nodes[index] for index in stage.order):
        operation = OPERATIONS.get(node.operation)
        if node.operation in SAMPLERS:
            return False
        heavy = operation and operation.rule in (TypeRule.REAL, TypeRule.DOUBLE)
        weight = 4 if node.operation in (*_CHEAP, *STANDARD) else _HEAVY_COST if heavy else 1
        total += node.varies * weight
    return total <= _LIGHT_UP_TO


class _StageWriter(Writer):
    def __init__(self, structure: Structure, stage: Stage, parameters: tuple[str, ...]) -> None:
        super().__init__(stage.tape)
        self._structure, self._stage, self._declared = structure, stage, set[str]()
        states = structure.state_names or ()
        data = *structure.covariates.labels, *["observed"] * structure.observation_size
        self._labels = {"state": states, "next": states, "parameter": parameters, "datum": data}

    def struct(self, name: str, signature: str, ending: list[str]) -> str:
        body = self.varying_lines(self._stage.results) + ending
        prepare = "__device__ void prepare(const double* parameters, const double* data, double t)"
        parts = [f"{kind} {field};" for kind, field in self.fields]
        parts += [block(prepare, self.shared_lines()), block(f"__device__ {signature} const", body)]
        return block(f"struct alignas(8) {name}", parts, ";")

    def stores(self) -> list[str]:
        structure = self._structure
        units = [
            f"store_unit<Functions>(state, {d}, {i});" for i, (d, _) in enumerate(structure.angles)
        ]
        return [
            f"store_count(state, {d}, {self._low(d)}, {self.use(index, 'double')});"
            if d in structure.counts
            else f"state[{d}] = {self.use(index, 'Real')};"
            for d, index in enumerate(self._stage.results[: structure.state_size])
        ] + units

    def returns(self) -> list[str]:
        return [f"return {self.use(self._stage.results[-1], 'Real')};"]

    def lines(self, index: int) -> list[str]:
        name, _, at = self.nodes[index][:3]
        *lines, last = super().lines(index)
        if name in STANDARD:
            lines += self._declare("Words", f"words{at // 4}", f"draws.words({at // 4})")
        if name == "normal":
            lines += self._declare("auto", f"normals{at // 4}", f"normals<Real>(words{at // 4})")
        labels = self._labels.get(name)
        return [*lines, f"{last}  // {labels[at]}" if labels else last]

    def read(self, index: int) -> str:
        name, arguments, at, kind = self.nodes[index][:4]
        if name == "normal":
            return f"normals{at // 4}[{at % 4}]"
        if name in STANDARD:
            return f"{name}<Real>(words{at // 4}[{at % 4}])"
        if name in SAMPLERS:
            wanted = ["double", "Real"][-len(arguments) :]
            return f"draw_{name}({', '.join(map(self.use, arguments, wanted))}, draws, {at})"
        if name in ("state", "next"):
            exact = kind is Kind.COUNT
            return f"load_count({name}, {at}, {self._low(at)})" if exact else f"{name}[{at}]"
        return {"parameter": f"parameters[{at}]", "datum": f"data[{at}]", "time": "t"}[name]

    def _low(self, d: int) -> int:
        return self._structure.state_size + self._structure.counts.index(d)

    def _declare(self, kind: str, name: str, value: str) -> list[str]:
        is_new = name not in self._declared
        self._declared.add(name)
        return [f"const {kind} {name} = {value};"] * is_new
