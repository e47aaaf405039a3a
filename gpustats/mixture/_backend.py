"""The primitives of `mixture` that both back ends have. The reference describes each."""

from typing import TYPE_CHECKING, Protocol

import numpy as np

from gpustats._runtime import call
from gpustats._runtime.arrays import Array
from gpustats._runtime.pieces import Piece
from gpustats.mixture import _reference
from gpustats.mixture._layout import ParameterLayout
from gpustats.mixture._records import Group, IterationRule, Race, Rows, State, Statistics, Worst


class Backend(Protocol):
    # What the rows hold.
    def survey_rows(self, rows: Rows, group: Group) -> np.ndarray: ...

    def survey_columns(self, rows: Rows, group: Group, centres: Array) -> np.ndarray: ...

    # Starts.
    def race(
        self, rows: Rows, group: Group, frames: Array, size: int, key: np.uint64, raw: bool = False
    ) -> Race: ...

    def sketch(
        self,
        rows: Rows,
        group: Group,
        frames: Array,
        whiteners: Array,
        size: int,
        key: np.uint64,
        raw: bool = False,
    ) -> tuple[Array, Array]: ...

    def worst_rows(
        self,
        rows: Rows,
        group: Group,
        layout: ParameterLayout,
        parameters: Array,
        blanks: np.ndarray,
        size: int,
    ) -> Worst: ...

    # EM.
    def accumulate(
        self, rows: Rows, group: Group, layout: ParameterLayout, state: State, mode: int
    ) -> Statistics: ...

    def update(
        self,
        statistics: Statistics,
        group: Group,
        layout: ParameterLayout,
        state: State,
        rule: IterationRule,
    ) -> None: ...

    def advance(
        self,
        rows: Rows,
        group: Group,
        layout: ParameterLayout,
        state: State,
        rule: IterationRule,
        most: int,
    ) -> None: ...

    def unpack(
        self,
        parameters: Array,
        layout: ParameterLayout,
        variances: Array,
        reg_covar: float,
        least_rows: int,
    ) -> Array: ...

    # The uses of a model.
    def score(
        self,
        rows: Rows,
        group: Group,
        layout: ParameterLayout,
        parameters: Array,
        wanted: str,
        out: Array,
    ) -> np.ndarray: ...

    def sample(
        self,
        piece: Piece,
        layout: ParameterLayout,
        parameters: Array,
        cumulative: Array,
        rows: slice,
        dtype: np.dtype,
        key: np.uint64,
    ) -> tuple[Array, Array]: ...

    # Planning.
    def fastest(self, rows: Rows, layout: ParameterLayout, scoring: bool) -> int: ...

    def run_bytes(self, rows: Rows, layout: ParameterLayout, longest: int) -> int: ...

    def prepare(self, rows: Rows, drawing: bool, accelerating: bool) -> None: ...


BACKENDS = call.Backends[Backend](_reference)

if TYPE_CHECKING:
    from gpustats.mixture import _cuda

    _CHECKED: Backend = _cuda
    Call = call.Call[Backend]
else:
    Call = call.Call  # A subscripted class would take microseconds more to call.
