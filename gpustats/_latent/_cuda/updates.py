"""The launches of an M-step."""

import cupy

from gpustats._latent._cuda.kernels import kernel, launch
from gpustats._latent.priors import ImaginaryRows
from gpustats._latent.records import Form, Term
from gpustats._latent.structure import Structure
from gpustats._runtime.arrays import Array, duplicate
from gpustats._runtime.launch import WARP_SIZE, round_up
from gpustats._runtime.records import by_value


def prepare_updates(structure: Structure, has_prior: bool) -> None:
    """Starts to compile the kernels that only some models need."""
    names = ["settle", "add_openings"] * structure.outline.is_stationary
    for name in names + ["constrain"] * structure.is_constrained + ["add_prior"] * has_prior:
        kernel(name)


def block_for(n_entries: int) -> int:
    """The threads of a block that shares out so many entries of one run."""
    return min(round_up(n_entries, WARP_SIZE), 256)


def eigenmodel_scratch(term: Term) -> int:
    """The numbers that `Eigenmodel` lays out for one run."""
    count, n = term.n_classes, term.width
    return (2 * count + 1) * n * n + 3 * count * n + 2 * count + n


def complete(
    structure: Structure, prior: ImaginaryRows | None, points: Array, sums: Array
) -> Array:
    _with_stationary("add_openings", structure, points, sums, structure.n_sums)
    if prior is not None:
        sizes = len(points), structure.size, structure.n_sums
        for term in prior.terms(structure):
            n_threads = len(points) * term.n_units * term.unit_sums
            own = by_value(Term, *term)
            launch(kernel("add_prior"), n_threads, points, sums, *sizes, own, *prior)
    return sums


def maximise(structure: Structure, points: Array, sums: Array) -> Array:
    points, count, sizes = duplicate(points), len(points), (structure.size, structure.n_sums)
    for term in structure.free_terms:
        own = *sizes, by_value(Term, *term)
        if term.form != Form.ELLIPTICAL:
            launch(kernel("maximise_units"), count * term.n_units, points, sums, count, *own)
            continue
        kernel("maximise_ellipses")(count, WARP_SIZE * min(term.n_classes, 32), points, sums, *own)
        if structure.is_constrained:
            scratch = cupy.empty((count, width := eigenmodel_scratch(term)))
            threads = block_for(term.n_classes * term.width**2)
            kernel("constrain")(count, threads, points, sums, *own, scratch, width)
    settle(structure, points)
    return points


def settle(structure: Structure, points: Array) -> None:
    _with_stationary("settle", structure, points)


def _with_stationary(name: str, structure: Structure, points: Array, *others: object) -> None:
    if structure.outline.is_stationary:
        n, gates = structure.outline.n_all, (structure.gates["initial"], structure.gate)
        kernel(name)(
            *(len(points), block_for(n * n), points, cupy.empty((len(points), n + 2, n))),
            *(structure.size, *(by_value(Term, *gate) for gate in gates), *others),
        )
