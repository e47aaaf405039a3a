"""The E-step of a fit's runs, whose plans are kept for as long as the runs stay the same."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpustats._runtime.slices import row_numbers
from gpustats._runtime.tables import pick
from gpustats.hmm._passes import Passes
from gpustats.hmm._update import counted_matrices
from gpustats.hmm.model import Model

# From some models, and the member whose sequences each is to see: their rows of `Counts`.
Count = Callable[[Model, np.ndarray], np.ndarray]


class Counter:
    """A `Count` for observations that are on the back end. Its first pass checks them."""

    def __init__(self, passes: Passes, tasks: np.ndarray) -> None:
        self.passes, self._tasks = passes, pick(tasks, tasks["model"].argsort(kind="stable"))
        self._n_tasks = np.bincount(tasks["model"])
        self._planned: tuple[bytes, bytes] | None = None
        self.plans: Any = None

    def __call__(self, model: Model, owners: np.ndarray) -> np.ndarray:
        is_first = self._planned is None
        self.use(model, owners)
        rows = self.passes.count(counted_matrices(model), self.plans)
        if is_first:
            self.passes.refuse_bad_values()
        return rows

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
        self.plans, self._planned = self.passes.plan_counts(own), key
