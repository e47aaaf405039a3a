"""Several steps of EM whose models stay on the GPU. The host sees only their log-likelihoods."""

import math
from typing import cast

import numpy as np

from gpustats._fitting.conjugate import Update
from gpustats._runtime import executor
from gpustats._runtime.executor import Cost
from gpustats.hmm._backend import BACKENDS, GPUBackend
from gpustats.hmm._passes import Passes
from gpustats.hmm._records import Counts, PiecePlan
from gpustats.hmm.model import Model

_GPU = cast(GPUBackend, BACKENDS.cuda)

LEAST_STEPS = 3  # Fewer would not repay moving the models to the device and back.
# Ctrl-C loses the steps of a burst, so those are few, and take an H100 some tens of milliseconds.
_MOST_STEPS, _MOST_PRODUCTS = 32, 10**11
_SHORT_PRODUCTS = 10**8  # A pass with fewer takes less time than its planning.
_RESIDENT_BYTES = 160  # for each of a model's counts


def most_steps(passes: Passes) -> int:
    """Of one burst for the passes' models, or 0 if they cannot take any."""
    call, model = passes.call, passes.job.model
    if not call.on_gpu or not passes.counts_on_device or model._varies:
        return 0
    count, cost = math.prod(model.batch_shape), Cost(_RESIDENT_BYTES * Counts.width(model, 1))
    if executor.capacity(call, count, cost) < count:
        return 0
    cost = Cost(0, _MOST_PRODUCTS // (passes.products + 1), passes.job.dtype)
    return min(executor.capacity(call, _MOST_STEPS, cost), _MOST_STEPS)


def prepare(passes: Passes) -> None:
    if most_steps(passes):
        _GPU.prepare_resident(passes.job)


class Burst:
    """It starts from the passes' models, whose rows of `Counts` are known."""

    def __init__(
        self, passes: Passes, plans: list[PiecePlan], counts: np.ndarray, update: Update
    ) -> None:
        self._passes, self._plans, self._call = passes, plans, passes.call
        self._resident = _GPU.Resident(passes.job, counts, update)
        # With so few models left, to plan a smaller pass costs less than to go on with this one.
        self.fewest = len(counts) // 2 if passes.products > _SHORT_PRODUCTS else 0

    def step(self, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of the `wanted` models took the step, and all their log-likelihoods."""
        moving = self._call.send(wanted)
        self._resident.maximise(moving)
        totals = self._resident.replace_counts(self._passes.count_with(self._resident, self._plans))
        return self._call.fetch(moving), self._call.fetch(totals)

    def reached(self) -> tuple[Model, np.ndarray]:
        """The models and their counts."""
        return self._resident.fetched(self._call.fetch)
