"""Launching the series solver's likelihood, and writing its model for dual numbers."""

import functools
import math

import cupy

from gpustats._compiler.source import Writer, block, literal
from gpustats._compiler.tape import Kind
from gpustats._runtime.arrays import Array
from gpustats._runtime.device import current_card
from gpustats._runtime.launch import Flag, KernelFile, ceil_div, wait
from gpustats._statespace._cuda.source import layout_source
from gpustats._statespace.program import Program
from gpustats.gp._cuda.expressions import arguments
from gpustats.gp._records import Group, Outcome, Problem, Structure, powers_of
from gpustats.gp._series.programs import Purpose, program_for
from gpustats.gp._series.terms import Expansion

_SERIES = KernelFile("gp/series.cu")
_THREADS = 64  # Small blocks spread a small batch over the card.
_BUSY = 512  # threads of a multiprocessor
_WORTH_CUTTING = 6  # segments. Cutting takes nearly three times the arithmetic.


class _DualWriter(Writer):
    """Whatever depends on a parameter is a Dual, and the rest stays a double."""

    def __init__(self, program: Program) -> None:
        super().__init__(program.tape)
        self._duals: set[int] = set()
        for index, node in enumerate(self.nodes):
            if node.operation == "parameter" or not self._duals.isdisjoint(node.arguments):
                self._duals |= set() if node.kind is Kind.TRUTH else {index}

    def type_of(self, index: int) -> str:
        if self.nodes[index].kind is Kind.TRUTH:
            return "bool"
        return "Dual" if index in self._duals else "double"

    def use(self, index: int, wanted: str, varying: bool = True) -> str:
        node = self.nodes[index]
        return literal(node.detail, "double") if node.operation == "constant" else f"v{index}"

    def read(self, index: int) -> str:
        return f"{self.nodes[index].operation}[{self.nodes[index].detail}]"


@functools.lru_cache(maxsize=256)
def kernel_file(expansion: Expansion, structure: Structure) -> KernelFile:
    program = program_for(expansion, Purpose.FUSED)
    writer = _DualWriter(program)
    lines = writer.varying_lines(program.fixed.nodes + program.varying.nodes) + [
        f"{name}[{slot}] = {writer.use(index, 'Dual')};"
        for name in ("fixed", "varying")
        for slot, index in zip(*getattr(program, name), strict=True)
    ]
    inputs = "const Dual* parameter, const double* covariate, Dual* fixed, Dual* varying"
    powers = ", ".join(map(str, powers_of(structure)))
    members = [
        f"static constexpr int kWidth = {expansion.width}, kColumn = {expansion.column};",
        block(
            "__device__ static int power(int place)",
            [f"constexpr int kPowers[] = {{{powers}}};", "return kPowers[place];"],
        ),
        block(f"__device__ __forceinline__ static void entries({inputs})", lines),
    ]
    model = block("struct Model : Layout", members, ";\n")
    return _SERIES.followed_by(layout_source(program.layout) + model)


def series_bytes(expansion: Expansion, n_steps: int) -> int:
    """Segments are cut only until they fill the card, so their memory does not count."""
    return 16 * expansion.width


def series(
    problem: Problem,
    group: Group,
    order: Array | None,
    expansion: Expansion,
    jitter: float,
    summary: Array,
    gradients: Array | None,
) -> Outcome:
    count, size, x = len(group.tasks), max(expansion.size, 1), problem.x
    n_tangents = 1 if gradients is None else expansion.width - 1
    n_chains = count * problem.n_targets * n_tangents
    # The passes through a segment then take about as long as the walk over all the joins.
    most = math.isqrt(group.longest * 2 // size)
    n_segments = min(current_card().multiprocessors * _BUSY * 4 // size**2 // n_chains, most)
    n_segments = n_segments if n_segments >= _WORTH_CUTTING else 1
    n_threads, file = n_chains * n_segments, kernel_file(expansion, problem.structure)
    filter_segments, finish = file("filter_segments", x.dtype, "Model"), _SERIES("add_segments")
    sizes = x.shape[-1], problem.n_targets, n_tangents, n_segments, n_threads
    data, blocks = (*arguments(problem, group.table), order, jitter), ceil_div(n_threads, _THREADS)

    starts, totals, troubles = None, cupy.empty((n_threads, 2)), Flag()
    troubles.word[0] = troubles.word[1] = 0
    if n_segments > 1:
        condense, join = file("condense_segments", x.dtype, "Model"), _SERIES("join_segments", size)
        effects = cupy.empty((n_threads, 2 * size * (3 * size + 2)))
        starts = cupy.empty((n_threads, 2 * size * (size + 1)))
        condense(blocks, _THREADS, *data, *sizes, effects)
        join(ceil_div(n_chains, 32), 32, effects, starts, n_tangents, n_segments, n_chains)
    filter_segments(blocks, _THREADS, *data, *sizes, starts, totals, troubles.address)
    finish(
        ceil_div(count * n_tangents, _THREADS),
        _THREADS,
        *(group.table, totals, summary, gradients, count, problem.n_targets * n_segments),
        *(n_tangents, jitter, troubles.address, problem.flag),
    )
    wait()
    has_failed, is_unsorted = troubles.word
    return Outcome.UNSORTED if is_unsorted else Outcome.FAILED if has_failed else Outcome.SOUND
