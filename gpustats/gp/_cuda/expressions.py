"""A covariance as a C++ type, from the templates of kernels/gp/covariances.cuh, and its kernels."""

import functools
from typing import Any

import numpy as np

from gpustats._runtime.launch import Kernel, KernelFile, instance
from gpustats.gp._correlation import Correlation
from gpustats.gp._cuda.correlations import source_of
from gpustats.gp._records import Node, Problem, Structure

# A thread keeps a sum for each, in local memory once they are many.
MOST_HYPERPARAMETERS = 1024


def _spell(structure: Structure, stored: np.dtype, dtype: np.dtype, seen: list[Correlation]) -> str:
    """The n-th of the correlations that are `seen` is the template Correlation{n}."""
    if isinstance(structure, Node):
        return instance(
            structure.kind, dtype, *(_spell(side, stored, dtype, seen) for side in structure[1:])
        )
    seen += [structure.correlation] * (structure.correlation not in seen)
    columns = instance("SomeColumns", *structure.columns) if structure.columns else "AllColumns"
    template = f"Correlation{seen.index(structure.correlation)}"
    return instance("Scaled", dtype, instance(template, stored, dtype, columns))


@functools.lru_cache(maxsize=256)
def spelled(structure: Structure, stored: np.dtype, dtype: np.dtype) -> tuple[str, str]:
    """The covariance's type, and the code of its correlations."""
    seen: list[Correlation] = []
    name = _spell(structure, stored, dtype, seen)
    return name, "".join(source_of(own, f"Correlation{n}") for n, own in enumerate(seen))


@functools.lru_cache(maxsize=1024)
def _file_for(
    file: KernelFile, structure: Structure, stored: np.dtype, dtype: np.dtype
) -> tuple[KernelFile, str]:
    name, source = spelled(structure, stored, dtype)
    return file.followed_by(source), name


def kernel(file: KernelFile, template: str, problem: Problem, *further: Any) -> Kernel:
    """A kernel that evaluates the problem's covariance, with any further template arguments."""
    x, dtype = problem.x, problem.dtype
    file, covariance = _file_for(file, problem.structure, x.dtype, dtype)
    return file(template, x.dtype, dtype, x.shape[-1], covariance, *further)


def arguments(problem: Problem, table: Any) -> tuple[Any, ...]:
    """GP_PARAMETERS."""
    return *problem[:4], table, problem.n_outputs, problem.flag
