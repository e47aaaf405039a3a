"""Writing a layout and a program as CUDA. system.cuh and entries.cu say how kernels use them."""

import functools
import sys

import numpy as np

from gpustats._compiler.source import Writer, block, literal
from gpustats._statespace.layout import (
    MOST_LISTED,
    MOST_UNROLLED_CHANNELS,
    OF_CHANNELS,
    Layout,
    Matrices,
    Pattern,
)
from gpustats._statespace.program import Program

_INPUTS = "const double* parameter, const double* covariate, const double* weight, double* out"


@functools.lru_cache(maxsize=256)
def layout_source(layout: Layout) -> str:
    sizes = {
        "Size": layout.size,
        "Shown": layout.n_shown,
        "Channels": layout.n_channels,
        "Initial": layout.first_initial,
        "Fixed": layout.n_fixed,
        "Varying": layout.n_varying,
    }
    diffuse = (
        f"static constexpr double kDiffuseFrom = {min(layout.diffuse_from, sys.float_info.max)!r};"
    )
    structs = [_struct(*pair) for pair in zip(Matrices._fields, layout.patterns, strict=True)]
    return block("struct Layout", [_constants(sizes), diffuse, *structs], ";\n")


def _constants(values: dict[str, int]) -> str:
    return f"static constexpr int {', '.join(f'k{k} = {v:d}' for k, v in values.items())};"


def _struct(name: str, pattern: Pattern) -> str:
    n_rows, width = pattern.shape
    count, slots = int(pattern.free.sum()), pattern.free.cumsum().reshape(pattern.shape) - 1
    is_long = n_rows > MOST_UNROLLED_CHANNELS if name in OF_CHANNELS else count > MOST_LISTED
    if pattern.free.all():
        visit = f"visit(j, free[i * {width} + j], i * {width} + j);"
        body = ["#pragma unroll", f"for (int j = 0; j < {width}; ++j) {visit}"]
    else:
        cases = [
            " ".join(
                f"visit({j}, free[{slots[i, j]}], {slots[i, j]});"
                if pattern.free[i, j]
                else f"visit({j}, {literal(float(row[j]), 'double')}, -1);"
                for j in np.flatnonzero(row)
            )
            for i, row in enumerate(pattern.constants)
        ]
        body = [block("switch (i)", [f"case {i}: {own} break;" for i, own in enumerate(cases)])]
    sizes = {"First": pattern.first, "Count": count, "Unroll": 1 if is_long else max(n_rows, 2)}
    members = [
        _constants(sizes),
        f"static constexpr bool kVaries = {pattern.varies:d};",
        "template <typename Free, typename Visit>",
        block(
            "__device__ __forceinline__ static void row(int i, const Free& free, Visit visit)", body
        ),
    ]
    return block(f"struct {name.title()}", members, ";")


class _EntryWriter(Writer):
    def read(self, index: int) -> str:
        return f"{self.nodes[index].operation}[{self.nodes[index].detail}]"


@functools.lru_cache(maxsize=256)
def program_source(program: Program, with_derivatives: bool) -> str:
    writer, methods = _EntryWriter(program.tape), []
    for name in ("fixed", "varying"):
        name = f"through_{name}" if with_derivatives else name
        slots, nodes = getattr(program, name)
        lines = writer.varying_lines(nodes) + [
            f"out[{slot}] {'+' * with_derivatives}= {writer.use(index, 'double')};"
            for slot, index in zip(slots, nodes, strict=True)
        ]
        methods.append(block(f"__device__ void {name}({_INPUTS}) const", lines))
    sizes = {
        "Parameters": program.n_parameters,
        "Covariates": program.n_covariates,
        "Fixed": program.layout.n_fixed,
        "Varying": program.layout.n_varying,
    }
    members = [
        "using Real = double;",
        _constants(sizes),
        *(f"{kind} {field};" for kind, field in writer.fields),
        block("__device__ void prepare()", writer.shared_lines()),
        *methods,
    ]
    return block("struct Compiled", members, ";\n")
