"""Writing a stage as CUDA. kernels/infer/member.cuh says how kernels use it."""

import functools

from gpustats._compiler.source import Writer, block
from gpustats.infer._density import Density
from gpustats.infer._records import Stage, Term, nodes_of

_POINT = "const double* parameter, int direction"
_ROW = "const double* const* data, Index row, ParticleDraws draws, double* totals"


class _StageWriter(Writer):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage.tape)
        self._widths = stage.array_widths

    def read(self, index: int) -> str:
        name, arguments, at = self.nodes[index][:3]
        match name:
            case "datum":
                return f"data[{at[0]}][row * {self._widths[at[0]]} + {at[1]}]"
            case "parameter":
                return f"parameter[{at}]"
            case "direction" | "element":
                return name
            case "normal":
                return f"normals<double>(draws.words({at // 4}))[{at % 4}]"
            case "uniform" | "exponential":
                return f"{name}<double>(draws.words({at // 4})[{at % 4}])"
        return f"draw_{name}({', '.join(self.use(i, 'double') for i in arguments)}, draws, {at})"

    def expression(self, index: int) -> str:
        is_of_a_row = self.nodes[index].operation == "chain" and self.nodes[index].varies
        spelled = super().expression(index)
        return spelled.replace("chain(", "product<Careful>(") if is_of_a_row else spelled

    def added(self, terms: tuple[Term, ...], varying: bool) -> list[str]:
        def slot(term: Term) -> str:
            shift = (
                "" if term.shift is None else f" + int({self.use(term.shift, 'double', varying)})"
            )
            return f"{term.slot}{shift}"

        return [f"totals[{slot(own)}] += {self.use(own.node, 'double', varying)};" for own in terms]


@functools.lru_cache(maxsize=256)
def stage_source(stage: Stage, name: str = "Compiled") -> str:
    writer = _StageWriter(stage)
    row = writer.varying_lines((stage.seen, *nodes_of(stage.of_row)))
    row.append(
        block(f"if ({writer.use(stage.seen, 'double')} != 0)", writer.added(stage.of_row, True))
    )
    prior = [
        block(
            f"for (int element = lane; element < {count}; element += n_lanes)",
            writer.fixed_lines(nodes_of(terms)) + writer.added(terms, False),
        )
        for count, terms in stage.of_prior
    ]
    sizes = {"Parameters": stage.n_parameters, "Free": len(stage.free), "Width": stage.width}
    sizes["Arrays"] = len(stage.array_widths)
    # Each run of free entries is one shift.
    shifts = {k - i: i for i, k in enumerate(stage.free)}
    place = "".join(f"i <= {last} ? i + {shift} : " for shift, last in shifts.items())
    sizes["Chains"] = sum("product<" in line for line in row)
    inline = "__device__ __forceinline__"
    members = [
        "using Real = double;",
        f"static constexpr int {', '.join(f'k{k} = {v}' for k, v in sizes.items())};",
        *(f"{kind} {field};" for kind, field in writer.fields),
        block("__device__ static constexpr int free(int i)", [f"return {place}0;"]),
        block(f"{inline} void prepare({_POINT})", writer.shared_lines()),
        "template <bool Careful>",
        block(f"{inline} void add_row({_ROW}) const", row),
        block(
            f"{inline} static void add_prior({_POINT}, int lane, int n_lanes, double* totals)",
            prior,
        ),
    ]
    return block(f"struct {name}", members, ";\n")


@functools.lru_cache(maxsize=64)
def model_source(density: Density) -> str:
    """What climb.cu takes."""
    deviations = "".join(f"i == {i} || " for i in density.deviations)
    members = [
        stage_source(density.scoring, "Scoring"),
        stage_source(density.newton, "Newton"),
        f"static constexpr int kChannels = {density.outline.n_channels};",
        f"static constexpr bool kHasPrior = {density.has_prior:d};",
        block(
            "__device__ static constexpr bool is_deviation(int i)", [f"return {deviations}false;"]
        ),
    ]
    return block("struct Compiled", members, ";\n")
