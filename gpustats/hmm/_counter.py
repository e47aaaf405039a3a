"""The E-step of a fit's runs, whose plans are kept for as long as the runs stay the same."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np

from gpustats._runtime import executor
from gpustats._runtime.arrays import Array
from gpustats._runtime.executor import Cost
from gpustats._runtime.slices import row_numbers
from gpustats._runtime.tables import pick
from gpustats.hmm._backend import BACKENDS, GPUBackend, Resident
from gpustats.hmm._passes import Passes
from gpustats.hmm._records import Counts
from gpustats.hmm._update import counted_matrices
from gpustats.hmm.model import Model

GPU = cast(GPUBackend, BACKENDS.cuda)

_RESIDENT_BYTES = 160  # for each of a model's counts
_MANY_MODELS = 256  # The GPU makes the tables of so many in less time than the host does.

# From some models, and the member whose sequences each is to see: their rows of `Counts`.
Count = Callable[[Model, np.ndarray], np.ndarray]


class Counter:
    """A `Count` for observations that are on the back end. Its first pass checks them."""

    def __init__(self, passes: Passes, tasks: np.ndarray) -> None:
        self.passes, self._tasks = passes, pick(tasks, tasks["model"].argsort(kind="stable"))
        self._n_tasks = np.bincount(tasks["model"])
        self._planned: tuple[bytes, bytes] | None = None
        self._plans: Any = None

    def __call__(self, model: Model, owners: np.ndarray) -> np.ndarray:
        is_first = self._planned is None
        self.use(model, owners)
        if len(owners) >= _MANY_MODELS and self.can_stay():
            self.recount(resident := GPU.Resident(self.passes.job, None))
            rows = self.passes.call.fetch(resident.counts).copy()
        else:
            rows = self.passes.count(counted_matrices(model), self._plans)
        if is_first:
            self.passes.refuse_bad_values()
        return rows

    def can_stay(self, other_bytes: int = 0) -> bool:
        """Whether the models in use can be `Resident`, with those bytes more for each."""
        call, model = self.passes.call, self.passes.job.model
        if not call.on_gpu or not self.passes.counts_on_device or model._varies:
            return False
        cost = Cost(_RESIDENT_BYTES * Counts.width(model, 1) + other_bytes)
        return executor.capacity(call, len(model), cost) >= len(model)

    def recount(self, resident: Resident) -> Array:
        """Makes the planned pass under its models, and returns their log-likelihoods."""
        return resident.replace_counts(self.passes.count_with(resident, self._plans))

    def use(self, model: Model, owners: np.ndarray) -> None:
        self.passes.use(model)
        self.plan(np.arange(len(owners)), owners)

    def plan(self, runs: np.ndarray, owners: np.ndarray) -> None:
        """For passes under only those of the models in use."""
        if (key := (runs.tobytes(), owners.tobytes())) == self._planned:
            return
        sizes = self._n_tasks[owners]
        own = pick(self._tasks, row_numbers(self._n_tasks.cumsum()[owners] - sizes, sizes))
        own["model"] = own["entry"] = runs.repeat(sizes)
        own["slot"] = np.arange(len(own))
        self._plans, self._planned = self.passes.plan_counts(own), key
