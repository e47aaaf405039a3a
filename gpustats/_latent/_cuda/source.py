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


@functools.lru_cache(maxsize=256)
def source_of(formula: Formula, width: int, n_predictors: int, has_offset: bool) -> str:
    writer, n = _FormulaWriter(formula.tape), len(formula.links)
    ending = f"return {writer.use(formula.value, 'double')};"
    methods = {f"value({_ROW})": [*writer.varying_lines((formula.value,)), ending]}
    if n:
        lines = writer.varying_lines((formula.value, *formula.gradient, *formula.curvature))
        lines += [
            f"slopes[{c}] = {writer.use(i, 'double')};" for c, i in enumerate(formula.gradient)
        ]
        for c, b, index in zip(*np.tril_indices(n), formula.curvature, strict=True):
            lines.append(
                f"bends[{c}][{b}] = "
                f"{f'bends[{b}][{c}] = ' * int(b < c)}{writer.use(index, 'double')};"
            )
        methods[f"derivatives({_ROW}, double* slopes, double (*bends)[{n}])"] = [*lines, ending]
    has_trials = any(node.operation == "trials" for node in formula.tape.nodes)
    members = [
        "using Real = double;",
        f"static constexpr int kLocal = {n}, kWidth = {width}, kPredictors = {n_predictors};",
        f"static constexpr bool kHasTrials = {has_trials:d}, kHasOffset = {has_offset:d};",
        *(f"{kind} {field};" for kind, field in writer.fields),
        block("__device__ void prepare(const double* unit)", writer.shared_lines()),
        *(block(f"__device__ double {heading} const", body) for heading, body in methods.items()),
    ]
    return block("struct Compiled", members, ";\n")
