"""The primitives of `smc` that both back ends have. The reference describes each."""

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from gpustats._runtime import call
from gpustats._runtime.arrays import Array
from gpustats._runtime.pieces import Piece
from gpustats.smc import _reference
from gpustats.smc._records import Paths, Run, Settings, Structure


class Backend(Protocol):
    # Each back end says how to build the numbers of a model, which the others then take.
    def tables(self, structure: Structure, dtype: np.dtype) -> tuple[Any, ...]: ...

    def density_tables(self, structure: Structure, dtype: np.dtype) -> tuple[Any, ...]: ...

    def advance(
        self,
        piece: Piece,
        settings: Settings,
        model: Any,
        data: Array,
        step_ranges: np.ndarray | None,
        particles: Array,
        log_weights: Array,
    ) -> Run: ...

    def simulate(
        self, piece: Piece, settings: Settings, model: Any, data: Array
    ) -> tuple[Array, Array]: ...

    def resample(self, piece: Piece, log_weights: Array, method: int, key: np.uint64) -> Array: ...

    # From a filter's history.
    def quantiles(self, run: Run, levels: np.ndarray) -> Array: ...

    def paths(
        self,
        piece: Piece,
        settings: Settings,
        density: Any,
        data: Array,
        step_ranges: np.ndarray | None,
        run: Run,
        n_paths: int,
    ) -> Paths: ...

    # Planning.
    def scratch_bytes(self, settings: Settings) -> tuple[int, int]: ...

    def most_moves(self, settings: Settings) -> int: ...


BACKENDS = call.Backends[Backend](_reference)

if TYPE_CHECKING:
    from gpustats.smc import _cuda

    _CHECKED: Backend = _cuda
    Call = call.Call[Backend]
else:
    Call = call.Call  # A subscripted class would take microseconds more to call.
