"""The primitives of `gp` in NumPy and SciPy."""

from gpustats._runtime.memory import host_bytes as free_bytes
from gpustats.gp._records import Problem
from gpustats.gp._reference.algebra import (
    factor,
    invert,
    normals,
    products,
    unwhiten,
    whiten,
)
from gpustats.gp._reference.fused import capacities, sweep
from gpustats.gp._reference.matrices import contract, cross, posterior, summarise, training
from gpustats.gp._reference.series import series, series_bytes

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
    "posterior",
    "prepare",
    "products",
    "series",
    "series_bytes",
    "summarise",
    "sweep",
    "training",
    "unwhiten",
    "whiten",
]

PADDING = 1
FACTORING_COPIES = 1
INVERTING_COPIES = 2


def entry_bytes(problem: Problem) -> int:
    return 8


def prepare(problem: Problem, groups: list, gradient: bool) -> None:
    """Hears which groups are coming. A GPU begins to compile."""
