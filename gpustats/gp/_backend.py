"""The primitives of `gp` that both back ends have. The reference describes each."""

from typing import TYPE_CHECKING, Protocol

import numpy as np

from gpustats._runtime import call
from gpustats._runtime.arrays import Array
from gpustats.gp import _reference
from gpustats.gp._records import Factored, Group, Moments, Outcome, Problem, Screening
from gpustats.gp._series.terms import Expansion


class Backend(Protocol):
    PADDING: int  # A group's size is a multiple of this.
    FACTORING_COPIES: int  # of a matrix, while it is factored
    INVERTING_COPIES: int

    # Whole GPs, for a group that has one of the `capacities`.
    def capacities(self, problem: Problem, gradient: bool) -> tuple[int, ...]: ...

    def sweep(self, problem: Problem, group: Group, summary: Array, gradients: Array) -> None: ...

    # The steps for any other group that read the data.
    def training(
        self, problem: Problem, group: Group, jitters: Array, whole: bool = True
    ) -> tuple[Array, Array, Array]: ...

    def cross(
        self, problem: Problem, group: Group, span: slice, column: int | None = None
    ) -> tuple[Array, Array]: ...

    def summarise(
        self,
        problem: Problem,
        group: Group,
        jitters: Array,
        factors: Array,
        diagonals: Array,
        whitened: Array,
        summary: Array,
    ) -> None: ...

    def posterior(
        self,
        problem: Problem,
        group: Group,
        span: slice,
        summary: Array,
        rows: Array,
        variances: Array,
        weights: Array,
        others: Array,
        out: Moments,
        slopes: bool = False,
    ) -> None: ...

    def contract(
        self, problem: Problem, group: Group, summary: Array, inverses: Array, alphas: Array
    ) -> Array: ...

    # Series along one column.
    def series(
        self,
        problem: Problem,
        group: Group,
        order: Array | None,
        expansion: Expansion,
        jitter: float,
        summary: Array,
        gradients: Array | None,
    ) -> Outcome: ...

    def series_bytes(self, expansion: Expansion, n_steps: int) -> int: ...

    # Linear algebra.
    def factor(self, matrices: Array, in_steps: bool = False) -> Array:
        """`in_steps` lets our own kernel do it, for matrices that `training` has made."""

    def invert(self, factors: Array) -> Array: ...

    def whiten(self, factors: Array, rows: Array) -> Array: ...

    def unwhiten(self, factors: Array, rows: Array) -> Array: ...

    def products(self, a: Array, b: Array) -> Array: ...

    def normals(
        self, functions: Array, samples: slice, size: int, dtype: np.dtype, key: np.uint64
    ) -> Array: ...

    # Planning.
    def entry_bytes(self, problem: Problem) -> int: ...

    def free_bytes(self) -> float: ...

    def prepare(self, problem: Problem, groups: list[Group], gradient: bool) -> None: ...


class GPUBackend(Backend, Protocol):
    """Only a GPU has `capacities` for more than the gradient."""

    def on_chip(
        self,
        problem: Problem,
        group: Group,
        summary: Array,
        out: Moments | None,
        keep: bool,
        screening: Screening = ...,
    ) -> Factored: ...

    def screen(self, problem: Problem, wanted: Screening) -> None: ...


BACKENDS = call.Backends[Backend](_reference)

if TYPE_CHECKING:
    from gpustats.gp import _cuda

    _CHECKED: GPUBackend = _cuda
    Call = call.Call[Backend]
else:
    Call = call.Call  # A subscripted class would take microseconds more to call.
