"""The primitives that both back ends have. The reference describes each."""

from typing import TYPE_CHECKING, Protocol

import numpy as np

from gpustats._runtime import call
from gpustats._runtime.arrays import Array
from gpustats.infer import _reference
from gpustats.infer._bounds import Bounds
from gpustats.infer._density import Density
from gpustats.infer._records import Rows, Sampling, Search, Stage, Starts


class Runs(Protocol):
    """The searches of a piece, `n_starts` for each member."""

    def advance(self) -> bool:
        """Works for a fraction of a second, and says whether any is still running."""

    def best(self) -> Array:
        """Each member's winner so far, as a `Run`."""


class Chains(Protocol):
    draws: Array  # (members, chain, draw, F + 2): also the log density, and whether it diverged

    def advance(self) -> np.ndarray:
        """Works for a fraction of a second, and gives each one's `CHAIN` on the host."""


class Backend(Protocol):
    def sum_rows(
        self,
        stage: Stage,
        rows: Rows,
        points: Array | None = None,
        owners: Array | None = None,
        n_directions: int = 1,
        flag: int | None = None,
    ) -> Array: ...

    def map_rows(self, stage: Stage, rows: Rows, key: np.uint64) -> Array: ...

    def start_runs(
        self,
        density: Density,
        rows: Rows,
        survey: Array,
        bounds: Bounds,
        kicks: np.ndarray,
        search: Search,
    ) -> Runs: ...

    def start_chains(
        self,
        stage: Stage,
        rows: Rows,
        starts: Starts,
        bounds: Bounds,
        sampling: Sampling,
        key: np.uint64,
    ) -> Chains: ...

    def summarise(self, draws: Array, size: int) -> Array: ...


BACKENDS = call.Backends[Backend](_reference)

if TYPE_CHECKING:
    from gpustats.infer import _cuda

    _CHECKED: Backend = _cuda
    Call = call.Call[Backend]
else:
    Call = call.Call
