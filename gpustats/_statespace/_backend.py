"""The primitives that both back ends have. The reference describes each."""

from typing import TYPE_CHECKING, Protocol

from gpustats._runtime import call
from gpustats._runtime.arrays import Array
from gpustats._statespace import _reference
from gpustats._statespace.layout import Layout
from gpustats._statespace.program import Program
from gpustats._statespace.records import Inputs, Outputs


class Backend(Protocol):
    STEPS_A_JOIN: float

    def prepare(self, program: Program) -> None: ...

    def fixed_entries(self, program: Program, points: Array) -> Array: ...

    def varying_entries(
        self, program: Program, points: Array, covariates: Array, tasks: Array, n_places: int
    ) -> Array: ...

    def forward(
        self, layout: Layout, inputs: Inputs, out: Outputs, seams: Array | None, flag: int | None
    ) -> Array: ...

    def backward(
        self,
        layout: Layout,
        inputs: Inputs,
        out: Outputs | None,
        seams: Array | None,
        flag: int | None,
        longest: int,
    ) -> tuple[Array, Array]: ...

    def compare_seams(self, layout: Layout, tasks: Array, seams: Array, totals: Array) -> None: ...

    def through_entries(
        self,
        program: Program,
        points: Array,
        covariates: Array,
        inputs: Inputs,
        totals: Array,
        varying_slopes: Array,
    ) -> Array: ...

    def busy_tasks(self, layout: Layout) -> int: ...

    def trail_words(self, layout: Layout, is_gradient: bool) -> int: ...


BACKENDS = call.Backends[Backend](_reference)

if TYPE_CHECKING:
    from gpustats._statespace import _cuda

    _CHECKED: Backend = _cuda
    Call = call.Call[Backend]
else:
    Call = call.Call
