"""Writing a traced formula as CUDA. kernels/latent/formulas.cuh says how the kernels use it."""

import functools

import numpy as np

from gpustats._compiler.source import Writer, block
from gpustats._latent.formulas import Formula

_ROW = "const double* x, double rise, double trials"


class _FormulaWriter(Writer):
    def read(self, index: int) -> str:
        node = self.nodes[index]
        return node.operation if node.detail is None else f"{node.operation}[{node.detail}]"

    def row_lines(self, results: tuple[int, ...]) -> list[str]:
        """`varying_lines`, in which the sine and the cosine of one angle are computed together."""
        order = [i for i in self.tape.needed_for(results) if self.nodes[i].varies]
        waves = {self.nodes[i][:2]: i for i in order if self.nodes[i].operation in ("sin", "cos")}
        found = []
        for index in order:
            operation, arguments = self.nodes[index][:2]
            pair = [waves.get((name, arguments)) for name in ("sin", "cos")]
            if operation not in ("sin", "cos") or None in pair:
                found += self.lines(index)
            elif index == min(own for own in pair if own is not None):
                sine, cosine, angle = f"v{pair[0]}", f"v{pair[1]}", self.use(arguments[0], "double")
                found += [f"double {sine}, {cosine};", f"sincos({angle}, &{sine}, &{cosine});"]
        return found


@functools.lru_cache(maxsize=256)
def source_of(formula: Formula, width: int, n_predictors: int, has_offset: bool) -> str:
    writer, n = _FormulaWriter(formula.tape), len(formula.links)
    ending = f"return {writer.use(formula.value, 'double')};"
    methods = {f"__device__ double value({_ROW})": [*writer.row_lines((formula.value,)), ending]}
    if n:
        lines = writer.row_lines((formula.value, *formula.gradient, *formula.curvature))
        lines += [
            f"slopes[{c}] = {writer.use(i, 'double')};" for c, i in enumerate(formula.gradient)
        ]
        for c, b, index in zip(*np.tril_indices(n), formula.curvature, strict=True):
            lines += [
                f"bends[{i}][{j}] = {writer.use(index, 'double')};"
                for i, j in sorted({(c, b), (b, c)})
            ]
        heading = f"derivatives(Product chain, {_ROW}, double* slopes, double (*bends)[{n}])"
        methods[f"template <typename Product>\n__device__ double {heading}"] = [*lines, ending]
    has_trials = any(node.operation == "trials" for node in formula.tape.nodes)
    members = [
        "using Real = double;",
        f"static constexpr int kLocal = {n}, kWidth = {width}, kPredictors = {n_predictors};",
        f"static constexpr bool kHasTrials = {has_trials:d}, kHasOffset = {has_offset:d};",
        *(f"{kind} {field};" for kind, field in writer.fields),
        block("__device__ void prepare(const double* unit)", writer.shared_lines()),
        *(block(f"{heading} const", body) for heading, body in methods.items()),
    ]
    return block("struct Compiled", members, ";\n")
