"""The primitives that both back ends have. The reference describes each."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from gpustats._fitting.acceleration import Climbs
from gpustats._latent import _reference
from gpustats._latent.priors import ImaginaryRows
from gpustats._latent.records import Table
from gpustats._latent.structure import Structure
from gpustats._runtime import call
from gpustats._runtime.arrays import Array


class Backend(Protocol):
    def plan(self, structure: Structure, spans: np.ndarray, n_runs: int) -> Any: ...

    def expect(
        self, structure: Structure, table: Table, plan: Any, points: Array, mode: int, depth: int
    ) -> tuple[Array, Array]: ...

    def complete(
        self, structure: Structure, prior: ImaginaryRows | None, points: Array, sums: Array
    ) -> Array: ...

    def maximise(self, structure: Structure, points: Array, sums: Array) -> Array: ...

    def costs(self, structure: Structure) -> tuple[int, int]: ...


class Climber(Protocol):
    def step(
        self, trials: Array, sums: Array, runs: Array, going: Array, history: Array
    ) -> None: ...


class GPUBackend(Backend, Protocol):
    """A GPU also steers accelerated steps. Their reference is `_fitting.acceleration`."""

    @property
    def Climber(self) -> Callable[[Structure, Climbs, int, float], Climber]: ...

    def climb_bytes(self, structure: Structure) -> int: ...

    def prepare_climbs(self, structure: Structure) -> None: ...

    def prepare_updates(self, structure: Structure, has_prior: bool) -> None: ...


BACKENDS = call.Backends[Backend](_reference)

if TYPE_CHECKING:
    from gpustats._latent import _cuda

    _CHECKED: GPUBackend = _cuda
    Call = call.Call[Backend]
else:
    Call = call.Call
