"""Writing a stage as CUDA. kernels/infer/member.cuh says how kernels use it."""

import functools

from gpustats._compiler.source import Writer, block
from gpustats.infer._cuda.haste import Hasty, hastened
from gpustats.infer._density import Density
from gpustats.infer._records import Stage, Term, nodes_of

_POINT = "const double* parameter, int direction"
_ROW = "const double* const* data, Index row, double* totals"


class _StageWriter(Writer):
    def __init__(self, stage: Stage) -> None:
        super().__init__(stage.tape)
        self._widths = stage.array_widths
        self._hasty_calls: frozenset[int] = frozenset()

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
        if index not in self._hasty_calls:
            return super().expression(index)
        name, arguments = self.nodes[index][:2]
        return f"haste.{name}({', '.join(self.use(own, 'double') for own in arguments)})"

    def row(self, stage: Stage) -> list[str]:
        lines = self.varying_lines(stage.row_nodes)
        return [*lines, block(self._if_seen(stage), self.added(stage.of_row, True))]

    def hasty_row(self, hasty: Hasty) -> list[str]:
        stage, is_sound, self._hasty_calls = hasty
        lines = self.varying_lines((is_sound, *stage.row_nodes))
        verdict = f"failed |= haste.failed || !{self.use(is_sound, 'bool')};"
        ending = block(self._if_seen(stage), [*self.added(stage.of_row, True), verdict])
        self._hasty_calls = frozenset()
        return ["Haste haste;", *lines, ending]

    def _if_seen(self, stage: Stage) -> str:
        return f"if ({self.use(stage.seen, 'double')} != 0)"

    def added(self, terms: tuple[Term, ...], varying: bool) -> list[str]:
        def slot(term: Term) -> str:
            shift = (
                "" if term.shift is None else f" + int({self.use(term.shift, 'double', varying)})"
            )
            return f"{term.slot}{shift}"

        return [f"totals[{slot(own)}] += {self.use(own.node, 'double', varying)};" for own in terms]


@functools.lru_cache(maxsize=256)
def stage_source(stage: Stage, name: str = "Compiled") -> str:
    # The stages that steer a search or a chain are hastened. A fit's own likelihood is not.
    hasty = hastened(stage) if stage.has_slopes else None
    writer = _StageWriter(hasty.stage if hasty else stage)  # Its tape goes on from the stage's.
    row, hasty_row = writer.row(stage), writer.hasty_row(hasty) if hasty else []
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
    sizes["IsHasty"] = int(stage.has_slopes)
    inline = "__device__ __forceinline__"
    members = [
        "using Real = double;",
        f"static constexpr int {', '.join(f'k{k} = {v}' for k, v in sizes.items())};",
        *(f"{kind} {field};" for kind, field in writer.fields),
        block("__device__ static constexpr int free(int i)", [f"return {place}0;"]),
        block(f"{inline} void prepare({_POINT})", writer.shared_lines()),
        block(f"{inline} void add_row({_ROW}, ParticleDraws draws) const", row),
        block(f"{inline} void add_row_hastily({_ROW}, bool& failed) const", hasty_row),
        block(
            f"{inline} static void add_prior({_POINT}, int lane, int n_lanes, double* totals)",
            prior,
        ),
    ]
    return block(f"struct {name}", members, ";\n")


@functools.lru_cache(maxsize=64)
def model_source(density: Density) -> str:
    """What climb.cu takes."""
    members = [
        stage_source(density.scoring, "Scoring"),
        stage_source(density.newton, "Newton"),
        f"static constexpr int kChannels = {density.outline.n_channels};",
        f"static constexpr bool kHasPrior = {density.has_prior:d};",
        f"static constexpr unsigned kDeviations = {sum(1 << i for i in density.deviations)};",
    ]
    return block("struct Compiled", members, ";\n")
