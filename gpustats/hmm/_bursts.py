"""Steps of EM whose models stay on the GPU. The host reads at most their scores and marks."""

import numpy as np

from gpustats._fitting.acceleration import Climbs
from gpustats._fitting.conjugate import Update
from gpustats._fitting.stopping import Goal
from gpustats._fitting.surface import Ascent
from gpustats._runtime import executor
from gpustats._runtime.arrays import Array
from gpustats._runtime.executor import Cost
from gpustats._runtime.progress import Progress
from gpustats.hmm import _points
from gpustats.hmm._counter import GPU, Counter
from gpustats.hmm._passes import Passes
from gpustats.hmm._records import Counts
from gpustats.hmm.model import Model

LEAST_STEPS = 3  # Fewer would not repay moving the models to the device and back.
# Ctrl-C loses the steps of a burst, so those are few, and take an H100 some tens of milliseconds.
_MOST_STEPS, _MOST_PRODUCTS = 32, 10**11
_SHORT_PRODUCTS = 10**8  # A pass with fewer takes less time than its planning.


def most_steps(counter: Counter) -> int:
    """Of one burst for the counter's models, or 0 if they cannot take any."""
    if not counter.can_stay():
        return 0
    passes = counter.passes
    cost = Cost(0, _MOST_PRODUCTS // (passes.products + 1), passes.job.dtype)
    return min(executor.capacity(passes.call, _MOST_STEPS, cost), _MOST_STEPS)


def prepare(counter: Counter, accelerating: bool = False) -> None:
    if counter.can_stay():
        GPU.prepare_steps(counter.passes.job, accelerating)


def _fewest(passes: Passes, n_runs: int) -> int:
    """With so few runs left, to plan a smaller pass costs less than to go on with this one."""
    return n_runs // 2 if passes.products > _SHORT_PRODUCTS else 0


class Burst:
    """Plain steps from the counter's models, whose rows of `Counts` are known."""

    def __init__(self, counter: Counter, counts: np.ndarray, update: Update) -> None:
        self._counter, self._call = counter, counter.passes.call
        self._resident = GPU.Resident(counter.passes.job, counts)
        self._stepper = GPU.Stepper(self._resident, update)
        self.fewest = _fewest(counter.passes, len(counts))

    def step(self, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of the `wanted` models took the step, and all their log-likelihoods."""
        moving = self._call.send(wanted)
        self._stepper.maximise(moving)
        self._resident.tabulate()
        totals = self._counter.recount(self._resident)
        return self._call.fetch(moving), self._call.fetch(totals)

    def reached(self) -> tuple[Model, np.ndarray]:
        """The models and their counts."""
        return self._stepper.fetched(self._call.fetch)


def accelerate(
    counter: Counter,
    owners: np.ndarray,
    values: np.ndarray,
    goal: Goal,
    rounding: np.ndarray,
    update: Update,
    max_iter: int,
    bar: Progress,
) -> Ascent | None:
    """Accelerated steps from the counter's models, which have those values, if they can stay on the
    GPU. A run that needs one of the host's M-steps ends as `Stop.RUNNING`."""
    passes, call, count = counter.passes, counter.passes.call, len(owners)
    # For each count, a model has at most one coordinate and six numbers.
    width = Counts.width(passes.job.model, 1)
    if not counter.can_stay(Climbs.run_bytes(6 * width, width)):
        return None
    resident, fewest = GPU.Resident(passes.job, None), _fewest(passes, count)
    stepper = GPU.Stepper(resident, update)
    points = call.send(stepper.points())
    climbs = Climbs.begin(call, points, values, stepper.n_coordinates, goal, rounding=rounding)
    moving = call.send(np.ones(count, bool))

    def step(history: Array) -> bool:
        nonlocal fewest
        counter.recount(resident)
        stepper.maximise(moving)
        stepper.accelerate(moving, climbs, history, max_iter + 1)
        resident.tabulate()
        if 0 < len(going := np.flatnonzero(call.fetch(moving))) <= fewest:
            counter.plan(going, owners[going])
            fewest = _fewest(passes, len(going))
        return len(going) > 0

    found = climbs.finish(call, step, max_iter, bar)
    return found._replace(points=_points.pack(stepper.models(found.points)))
