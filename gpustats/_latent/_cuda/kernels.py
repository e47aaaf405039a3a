"""Which kernels serve a structure. They are all asked for at once, and so compile side by side."""

import functools
from typing import Any, NamedTuple

import cupy

from gpustats._latent._cuda.source import source_of
from gpustats._latent.records import Counted, Depth, Form, Solver, Term
from gpustats._latent.structure import TOTAL, Structure
from gpustats._runtime.launch import (
    WARP_SIZE,
    Kernel,
    KernelFile,
    ceil_div,
    instance,
    next_power_of_two,
)

_NAMES = (
    "accelerate accumulate add_openings add_prior classify constrain join maximise_ellipses "
    "maximise_units merge moments prepare_ellipses prepare_formulas settle smooth tally transfer "
    "weigh_ellipses weigh_formulas weigh_symbols"
)
FILES = {name: KernelFile(f"latent/{name}.cu") for name in _NAMES.split()}

WARPS = 4  # of a block
_SUMS_IN_REGISTERS = 56
_STAGED_COLUMNS = 150  # of a block's warps together, in the static shared memory of moments.cu
_STARTS_TOGETHER = 4  # Up to so many states, one thread follows a segment from each of them.


def kernel(name: str, *arguments: object) -> Kernel:
    return FILES[name](name, *arguments)


def launch(own: Kernel, n_threads: int, *arguments: Any, threads: int = WARPS * WARP_SIZE) -> None:
    own(ceil_div(n_threads, threads), threads, *arguments)


class Adder(NamedTuple):
    """A kernel that takes a term's sums."""

    kernel: Kernel
    term: Term
    warps_a_part: int
    warps: int = WARPS  # of a block


class Kernels:
    def __init__(self, structure: Structure, is_incomplete: bool, depth: int, _device: int) -> None:
        self._structure, self._is_incomplete = structure, is_incomplete
        self.preparing = [
            (
                self._compiled("prepare_formulas", term)
                if term.form == Form.FORMULA
                else kernel("prepare_ellipses"),
                term,
            )
            for term in structure.emissions
            if term.unit_prepared
        ]
        self.weighing = [(self._weigher(term), term) for term in structure.emissions]
        terms = [TOTAL] * (depth > Depth.NONE) + structure.terms * (depth > Depth.VALUE)
        self.adding = [
            self._adder(term, depth == Depth.CURVATURE) for term in terms if term.unit_sums
        ]
        self._depth = depth
        if depth:
            self.classing()

    def classing(self) -> tuple[Kernel, ...]:
        """A mixture's one kernel, or a chain's three."""
        outline, predictors = self._structure.outline, _predictors_of(self._structure.gate)
        if not outline.is_chain:
            return (kernel("classify", predictors),)
        n = outline.n_all
        return (
            kernel("transfer", n, predictors, n // threads_a_transfer(n)),
            kernel("join", n, lanes_a_join(n)),
            kernel("smooth", n, predictors, self._depth != Depth.VALUE),
        )

    def _compiled(self, name: str, term: Term, *arguments: object) -> Kernel:
        has_offset = self._structure.outline.has_offset and term.n_local > 0
        formula = self._structure.formulas[term.number]
        source = source_of(formula, term.width, term.n_predictors * term.n_linear, has_offset)
        return FILES[name].followed_by(source)(name, *(arguments or ["Compiled"]))

    def _ellipses(self, term: Term) -> tuple[int | bool, ...]:
        return term.width, term.n_predictors, bool(term.is_heavy), self._is_incomplete

    def _weigher(self, term: Term) -> Kernel:
        if term.form == Form.FORMULA:
            return self._compiled("weigh_formulas", term)
        if term.form == Form.CHOICE:
            return kernel("weigh_symbols", _predictors_of(term))
        return kernel("weigh_ellipses", *self._ellipses(term))

    def _adder(self, term: Term, curves: bool) -> Adder:
        if term.form == Form.ELLIPTICAL:
            warps = min(_STAGED_COLUMNS // (term.n_predictors + term.width + 1), WARPS)
            return Adder(kernel("moments", *self._ellipses(term), warps), term, term.n_units, warps)
        if term.solver == Solver.COUNTS:
            at_once = (
                1
                if term.counted == Counted.TOTAL
                else min(max(next_power_of_two(term.width), 4), 16)
            )
            return Adder(
                kernel("tally", term.counted, at_once),
                term,
                term.n_units * ceil_div(term.width, at_once),
            )
        n = term.n_coordinates
        n_groups = ceil_div(n, max(_SUMS_IN_REGISTERS // (n + 2 if curves else 1), 1))
        rows = ceil_div(n, n_groups)
        if term.form == Form.FORMULA:
            score = instance("FormulaScore", "Compiled", curves)
            found = self._compiled("accumulate", term, score, rows, curves)
        else:
            score = instance("LogitScore", term.counted, term.width, term.n_predictors)
            found = kernel("accumulate", score, rows, curves)
        return Adder(found, term, term.n_units * ceil_div(n, rows))


_kept = functools.lru_cache(maxsize=256)(Kernels)


def kernels_for(structure: Structure, is_incomplete: bool, depth: int) -> Kernels:
    return _kept(structure, is_incomplete, depth, cupy.cuda.runtime.getDevice())


def threads_a_transfer(n_states: int) -> int:
    return 1 if n_states <= _STARTS_TOGETHER else n_states


def lanes_a_join(n_states: int) -> int:
    return min(next_power_of_two(n_states), 32)


def _predictors_of(choice: Term) -> int:
    """-1 is kConstant."""
    return -1 if choice.solver == Solver.COUNTS else choice.n_predictors
