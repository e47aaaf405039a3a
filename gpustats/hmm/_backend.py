"""The primitives of `hmm` that both back ends have. The reference describes each."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from gpustats._fitting.acceleration import Climbs
from gpustats._fitting.conjugate import Update
from gpustats._runtime import call
from gpustats._runtime.arrays import Array
from gpustats.hmm import _reference
from gpustats.hmm._records import Borders, Job, Pace, PiecePlan, WindowPlan, Windows
from gpustats.hmm.model import Model


class Backend(Protocol):
    # The recursions.
    def initial(self, job: Job) -> Array: ...

    def weighed(self, job: Job, plan: PiecePlan) -> Job: ...

    def forward(
        self,
        job: Job,
        plan: PiecePlan,
        rule: int,
        keep: int,
        entries: Array,
        totals: Array,
        ends: Array,
        table: Array,
    ) -> None: ...

    def smooth(
        self,
        job: Job,
        plan: PiecePlan,
        entries: Array,
        exits: Array,
        totals: Array,
        ends: Array,
        table: Array,
    ) -> object: ...

    def count(
        self,
        job: Job,
        plan: PiecePlan,
        entries: Array,
        exits: Array,
        totals: Array,
        ends: Array,
        n_matrices: int,
        table: Array = None,
    ) -> Array: ...

    # Joining the parts of a sequence that is cut.
    def transfer(self, job: Job, plan: PiecePlan, rule: int) -> Array: ...

    def multiply(
        self, rule: int, runs: Array, matrices: Array, scales: Array
    ) -> tuple[Array, Array]: ...

    def descend(
        self,
        rule: int,
        runs: Array,
        matrices: Array,
        scales: Array,
        entries: Array,
        messages: Array,
        totals: Array,
        ends: Array,
        below: Borders,
    ) -> None: ...

    def rows_agree(
        self, found: Array, found_rows: Array, guessed: Array, guessed_rows: Array, tolerance: float
    ) -> bool: ...

    # Paths. Each back end has its own kind of table.
    def path_table(self, job: Job, plan: PiecePlan) -> Array: ...

    def map_back(
        self, job: Job, plan: PiecePlan, rule: int, table: Array, draw: int, key: np.uint64
    ) -> Array: ...

    def trace(
        self,
        job: Job,
        plan: PiecePlan,
        rule: int,
        table: Array,
        messages: Array,
        paths: Array,
        draws: range,
        key: np.uint64,
    ) -> None: ...

    def draw(
        self,
        model: Model,
        members: slice,
        steps: slice,
        before: np.ndarray | None,
        trials: np.ndarray | None,
        key: np.uint64,
    ) -> tuple[Array, Array]: ...

    # Starts.
    def describe_windows(
        self, rows: Array, starts: Array, plan: WindowPlan, key: np.uint64
    ) -> Windows: ...

    def sum_windows(
        self,
        rows: Array,
        times: Array,
        starts: Array,
        windows: Windows,
        labels: Array,
        plan: WindowPlan,
        key: np.uint64,
    ) -> Array: ...

    # Planning.
    def prepare_starts(self) -> None: ...

    def pace(self, job: Job, rule: int) -> Pace: ...

    def row_bytes(self, job: Job) -> int: ...

    def prepare(
        self, job: Job, plan: PiecePlan, goal: str, rule: int, keep: int, n_matrices: int = 0, /
    ) -> None: ...


class Resident(Protocol):
    """Models that stay on a GPU, with the tables that its passes read."""

    counts: Array

    def tabulate(self) -> None: ...

    def replace_counts(self, parts: Iterable[tuple[PiecePlan, Array]]) -> Array: ...


class Stepper(Protocol):
    """Their steps of EM. The references are `_update.maximise` and `acceleration.accelerate`."""

    n_coordinates: int

    def maximise(self, moving: Array) -> None: ...

    def accelerate(
        self, moving: Array, climbs: Climbs, history: Array, most_passes: int
    ) -> None: ...

    def fetched(self, fetch: Callable[[Array], np.ndarray]) -> tuple[Model, np.ndarray]: ...

    def points(self) -> np.ndarray: ...

    def models(self, points: np.ndarray) -> Model: ...


class GPUBackend(Backend, Protocol):
    @property
    def Resident(self) -> Callable[[Job, np.ndarray | None], Resident]: ...

    @property
    def Stepper(self) -> Callable[[Any, Update], Stepper]: ...

    def prepare_steps(self, job: Job, accelerating: bool) -> None: ...


BACKENDS = call.Backends[Backend](_reference)

if TYPE_CHECKING:
    from gpustats.hmm import _cuda

    _CHECKED: GPUBackend = _cuda
    Call = call.Call[Backend]
else:
    Call = call.Call  # A subscripted class would take microseconds more to call.
