"""Spelling a covariance as a type, from the templates of kernels/gp/covariances.cuh."""

import functools
from typing import Any

import numpy as np

from gpustats._runtime.launch import instance
from gpustats.gp._records import Form, Node, Problem

# A thread keeps a sum for each, in local memory once they are many.
MOST_HYPERPARAMETERS = 1024


def spell(form: Form, dtype: np.dtype, n_dims: int) -> str:
    if isinstance(form, Node):
        return instance(form.kind, dtype, *(spell(side, dtype, n_dims) for side in form[1:]))
    kind, sizes = form.kind, [len(places) for places in form.places[1:]]
    if kind in ("constant", "white"):
        return instance("Flat", dtype, kind == "white")
    columns = instance("SomeColumns", *form.columns) if form.columns else f"AllColumns<{n_dims}>"
    if kind in ("periodic", "linear"):
        return instance(kind.title(), dtype, columns, *sizes)
    if kind.startswith("matern"):
        shape = instance("Matern", dtype, kind[-1])
    else:
        shape = instance(kind.title().replace("_", ""), dtype)
    return instance("Radial", dtype, shape, columns, sizes[0])


@functools.lru_cache(maxsize=256)
def _types(stored: np.dtype, dtype: np.dtype, n_dims: int, form: Form) -> tuple[Any, ...]:
    return stored, dtype, n_dims, spell(form, dtype, n_dims)


def types(problem: Problem) -> tuple[Any, ...]:
    """The template arguments with which a kernel that evaluates covariances starts."""
    return _types(problem.x.dtype, problem.dtype, problem.x.shape[-1], problem.form)


def arguments(problem: Problem, table: Any) -> tuple[Any, ...]:
    """GP_PARAMETERS."""
    return *problem[:4], table, problem.n_outputs, problem.flag
