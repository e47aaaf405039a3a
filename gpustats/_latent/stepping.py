"""Steps of EM whose points stay on the back end. The host reads only their values or marks."""

from collections.abc import Callable, Hashable
from typing import cast

import numpy as np

from gpustats._fitting.acceleration import Climbs
from gpustats._fitting.conjugate import Prior
from gpustats._fitting.stopping import Goal, Stop
from gpustats._fitting.surface import Ascent
from gpustats._latent import _reference, stationary
from gpustats._latent._backend import BACKENDS, Call, GPUBackend
from gpustats._latent.priors import ImaginaryRows
from gpustats._latent.records import SLACK
from gpustats._latent.structure import Structure
from gpustats._runtime import executor, pieces
from gpustats._runtime.arrays import Array
from gpustats._runtime.executor import Cost
from gpustats._runtime.progress import Progress

_GPU = cast(GPUBackend, BACKENDS.cuda)

_MOST_LOSSES = 8  # in a row, each of which leaves a quarter of the step
_FEWER = 0.75  # With that share of a pass's runs left, a smaller one is planned.


class Maximiser:
    """The M-step of one call."""

    def __init__(self, structure: Structure, prior: Prior | None = None) -> None:
        self.structure = structure
        self._prior = None if prior is None else ImaginaryRows.of(prior, structure)
        self._placed: dict[Hashable, ImaginaryRows | None] = {}
        # A good step may seem to lose this share of the value. Under a prior it may really lose.
        self.slack_share = SLACK if prior is None else np.inf

    def prepare(self, call: Call, accelerates: bool) -> None:
        """Starts to compile what the steps will need."""
        if call.on_gpu:
            _GPU.prepare_updates(self.structure, self._prior is not None)
            if accelerates:
                _GPU.prepare_climbs(self.structure)

    def completed(self, points: np.ndarray, sums: np.ndarray) -> np.ndarray:
        return _reference.complete(self.structure, self._prior, points, sums)

    def on_host(self, points: np.ndarray, sums: np.ndarray) -> np.ndarray:
        return _reference.maximise(self.structure, points, self.completed(points, sums))

    def complete(self, call: Call, points: Array, sums: Array) -> Array:
        """`completed`, on the back end."""
        if (place := call.place) not in self._placed:
            self._placed[place] = pieces.apply(call.send, self._prior)
        return call.backend.complete(self.structure, self._placed[place], points, sums)

    def following(self, call: Call, points: Array, sums: Array) -> Array:
        return call.backend.maximise(self.structure, points, self.complete(call, points, sums))

    def slack(self, value: np.ndarray, weight: np.ndarray) -> np.ndarray:
        return self.slack_share * (weight + abs(value))

    def shortened(self, call: Call, best: Array, trial: Array) -> Array:
        """The M-step is a sum over the units, so those that were exact may stay."""
        before, after = call.fetch(best), call.fetch(trial)
        found = np.where(
            self.structure.inexact & np.isfinite(before), 0.75 * before + after / 4, after
        )
        stationary.settle(self.structure, found)
        return call.send(found)


def iterate(
    call: Call,
    maximiser: Maximiser,
    sums_for: Callable[[np.ndarray], Callable[[Array], Array]],
    points: np.ndarray,
    weights: np.ndarray,
    thresholds: np.ndarray,
    max_iter: int,
    bar: Progress,
) -> tuple[Ascent, np.ndarray | None]:
    """Steps until a run gains less than its threshold. Also the sums there, if they are at hand.

    `sums_for` some of the runs gives the E-step of their points.
    """
    count, may_lose = len(points), not maximiser.structure.is_exact
    ends, value, history = points.copy(), np.full(count, np.nan), []
    n_iter = np.zeros(count, np.int64)
    stop = np.full(count, Stop.INTERRUPTED)
    losses = np.zeros(count, int)
    runs, best = np.arange(count), call.send(points)
    trial, sums_of, last_sums = best, sums_for(runs), None
    with bar.until_interrupted():
        for n_done in range(max_iter + 1):
            sums = sums_of(trial)
            found, going = call.fetch(sums[:, 0]), stop[runs] == Stop.INTERRUPTED
            gain = found - value[runs]
            lost = (
                going
                & ~(gain >= -maximiser.slack(value[runs], weights[runs]))
                & (may_lose and n_done > 0)
            )
            lost |= going & ~np.isfinite(found) & (may_lose and n_done > 0)
            reasons = np.full(len(runs), Stop.MAX_ITER if n_done == max_iter else Stop.INTERRUPTED)
            reasons[(abs(gain) < thresholds[runs]) & (losses[runs] == 0) & ~lost] = Stop.CONVERGED
            losses[runs] = np.where(lost, losses[runs] + 1, 0)
            reasons[losses[runs] == _MOST_LOSSES] = Stop.STALLED
            reasons[~np.isfinite(found) & ~lost] = Stop.FAILED
            any_lost, own = lost.any(), runs[going]
            best = call.xp.where(call.send(lost[:, None]), best, trial) if any_lost else trial
            value[own] = np.where(lost, value[runs], np.where(np.isfinite(found), found, np.nan))[
                going
            ]
            n_iter[own], stop[own] = n_done, reasons[going]
            history.append(np.full(count, np.nan))
            history[-1][own] = value[own]
            if len(ended := np.flatnonzero(going & (reasons != Stop.INTERRUPTED))) == count:
                ends = call.fetch(best).copy()
                last_sums = None if any_lost else call.fetch(sums).copy()
            elif len(ended):
                ends[runs[ended]] = call.fetch(best[call.send(ended)])
            if not len(kept := np.flatnonzero(stop[runs] == Stop.INTERRUPTED)):
                break
            following = maximiser.following(call, trial, sums)
            if any_lost:
                index = call.send(np.flatnonzero(lost))
                following[index] = maximiser.shortened(call, best[index], trial[index])
            trial = following
            if len(kept) <= _FEWER * len(runs):
                index = call.send(kept)
                runs, best, trial = runs[kept], best[index], trial[index]
                sums_of = sums_for(runs)
            bar.advance()
    if not history:
        raise KeyboardInterrupt
    if (left := stop[runs] == Stop.INTERRUPTED).any():
        ends[runs[left]] = call.fetch(best)[left]
    return Ascent(ends, value, n_iter, stop, np.stack(history, axis=1)), last_sums


def accelerate(
    call: Call,
    maximiser: Maximiser,
    sums_for: Callable[[np.ndarray], Callable[[Array], Array]],
    start: Ascent,
    weights: np.ndarray,
    goal: Goal,
    max_iter: int,
    bar: Progress,
) -> Ascent | None:
    """Accelerated steps from where those runs ended, if they can stay on a GPU."""
    structure, count = maximiser.structure, len(weights)
    if not call.on_gpu:
        return None
    if executor.capacity(call, count, Cost(_GPU.climb_bytes(structure))) < count:
        return None
    points, width = call.send(start.points), structure.n_directions
    climbs = Climbs.begin(call, points, start.value, width, goal, weight=weights, may_lose=True)
    climber = _GPU.Climber(structure, climbs, max_iter + 1, maximiser.slack_share)

    def pass_for(runs: np.ndarray) -> tuple[Callable[[Array], Array], Array, Array]:
        return sums_for(runs), call.send(runs), call.send(np.ones(len(runs), bool))

    runs, trials = np.arange(count), climbs.tried
    sums_of, slots, going = pass_for(runs)

    def step(history: Array) -> bool:
        nonlocal runs, trials, sums_of, slots, going
        sums = maximiser.complete(call, trials, sums_of(trials))
        climber.step(trials, sums, slots, going, history)
        if 0 < len(kept := np.flatnonzero(call.fetch(going))) <= _FEWER * len(runs):
            runs, trials = runs[kept], trials[call.send(kept)]
            sums_of, slots, going = pass_for(runs)
        return len(kept) > 0

    return climbs.finish(call, step, max_iter, bar)
