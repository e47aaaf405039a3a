"""The primitives of `gp` on a GPU: fused kernels, or our own around cuSOLVER's factorisation."""

from gpustats._runtime.memory import free_bytes
from gpustats.gp._cuda import algebra, fused, matrices
from gpustats.gp._cuda.algebra import factor, invert, normals, products, unwhiten, whiten
from gpustats.gp._cuda.fused import capacities, on_chip, screen, sweep
from gpustats.gp._cuda.matrices import contract, cross, posterior, summarise, training
from gpustats.gp._cuda.series import series, series_bytes
from gpustats.gp._records import Group, Problem

__all__ = [
    "FACTORING_COPIES",
    "INVERTING_COPIES",
    "PADDING",
    "capacities",
    "contract",
    "cross",
    "entry_bytes",
    "factor",
    "free_bytes",
    "invert",
    "normals",
    "on_chip",
    "posterior",
    "prepare",
    "products",
    "screen",
    "series",
    "series_bytes",
    "summarise",
    "sweep",
    "training",
    "unwhiten",
    "whiten",
]

PADDING = 32
FACTORING_COPIES = 2
INVERTING_COPIES = 3


def entry_bytes(problem: Problem) -> int:
    return problem.dtype.itemsize


def prepare(problem: Problem, groups: list[Group], gradient: bool) -> None:
    for group in groups:
        if group.capacity:
            fused.kernel_for(problem, group.capacity, gradient)
        else:
            matrices.prepare(problem, gradient)
            shape = len(group.tasks), group.size
            algebra.prepare(problem.dtype, *shape, not problem.by_cusolver, gradient)
