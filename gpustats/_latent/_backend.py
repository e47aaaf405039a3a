"""The primitives that both back ends have. The reference describes each."""

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from gpustats._latent import _reference
from gpustats._latent.records import Table
from gpustats._latent.structure import Structure
from gpustats._runtime import call
from gpustats._runtime.arrays import Array


class Backend(Protocol):
    def plan(self, structure: Structure, spans: np.ndarray, n_runs: int) -> Any: ...

    def expect(
        self, structure: Structure, table: Table, plan: Any, points: Array, mode: int, depth: int
    ) -> tuple[Array, Array]: ...

    def maximise(self, structure: Structure, points: Array, sums: Array) -> Array: ...

    def costs(self, structure: Structure) -> tuple[int, int]: ...


BACKENDS = call.Backends[Backend](_reference)

if TYPE_CHECKING:
    from gpustats._latent import _cuda

    _CHECKED: Backend = _cuda
    Call = call.Call[Backend]
else:
    Call = call.Call
