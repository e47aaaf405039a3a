"""EM accelerated by L-BFGS, for many runs in step.

EM's step is the gradient divided by the information of the complete data. In coordinates scaled by
the root of that information, L-BFGS starts from EM's step and learns only the directions in which
EM is slow. An iteration costs one pass over the data, as one of EM does. A step that loses is not
taken, and after a few of those the run takes EM's own, which cannot lose.

`accelerate` takes the steps on the host. kernels/fitting/acceleration.cuh takes the same steps on
the device, where `Climbs` is its state.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import numpy as np

from gpustats._fitting.stopping import Goal, Stop
from gpustats._fitting.surface import Ascent
from gpustats._runtime.arrays import Array, duplicate
from gpustats._runtime.call import Call
from gpustats._runtime.progress import Progress
from gpustats._runtime.records import record
from gpustats._runtime.tables import as_table

MEMORY = 10  # pairs of steps and changes of gradient
STRETCH = 12  # iterations over which a run's gains are added up
SHORTEST = 1 / 50  # of a full step
_FIRST_HISTORY = 32  # entries; it doubles when it is full

CLIMB = record(
    value=float,  # at the point reached
    n_passes=int,
    stop=int,  # It is INTERRUPTED for as long as the run goes on.
    plain=int,  # whether the trial point is EM's own
    may_lose=int,  # whether that can be worse than the point reached
    share=float,  # of EM's step, which is cut after it has lost
    calm=int,
    ratio=float,
    length=float,
    weight=float,  # of all the rows
    rounding=float,  # of a value
    **dict.fromkeys(Goal._fields, float),
)


class Step(NamedTuple):
    """One iteration of EM from some points, in the local coordinates of `coordinates`."""

    value: np.ndarray  # at the points; NaN if the iteration failed
    direction: np.ndarray  # (runs, P)
    information: np.ndarray  # (runs, P): times the direction, it is the gradient
    following: np.ndarray  # the points that EM goes to
    slack: np.ndarray  # a change of value that rounding, a floor or a prior could explain
    # If an M-step can lose, `move` starts from these rows, which may hold more than the points.
    anchor: np.ndarray | None = None


class Slopes(Protocol):
    """What a family gives `accelerate`."""

    goal: Goal  # by owner

    def step(self, points: np.ndarray, owners: np.ndarray) -> Step: ...

    def move(self, points: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The points at those local coordinates (runs, P)."""


class Climbs(NamedTuple):
    """Some runs on the device. Each array starts with an axis of them."""

    scalars: Array  # the fields of CLIMB
    vectors: Array
    reached: Array  # the best point so far,
    following: Array  # where EM goes from there,
    tried: Array  # and where the latest pass began

    @staticmethod
    def run_bytes(size: int, n_coordinates: int) -> int:
        return CLIMB.itemsize + 8 * (3 * size + _vectors_width(n_coordinates))

    @classmethod
    def begin(
        cls,
        call: Call,
        points: Array,
        values: np.ndarray,
        n_coordinates: int,
        goal: Goal,
        **fields: np.ndarray | bool,
    ) -> Self:
        """From points on the device, and their values. `fields` are the others of CLIMB."""
        scalars = np.zeros(len(points), CLIMB)
        first = {"value": values, "stop": Stop.INTERRUPTED, "plain": 1, "share": 1, "length": 1}
        for name, own in (first | goal._asdict() | fields).items():
            scalars[name] = own
        vectors = call.xp.empty((len(points), _vectors_width(n_coordinates)))
        return cls(call.send(as_table(scalars)), vectors, *map(duplicate, [points] * 3))

    def finish(
        self, call: Call, step: Callable[[Array], bool], max_iter: int, bar: Progress
    ) -> Ascent:
        """Repeats `step`, which adds to a history and says if any run goes on, or until Ctrl-C."""
        history = call.blank((len(self.scalars), _FIRST_HISTORY))
        with bar.until_interrupted():
            for n_done in range(max_iter + 1):
                if n_done == history.shape[1]:
                    history = call.xp.concatenate([history, call.blank(history.shape)], axis=1)
                if not step(history):
                    break
                bar.advance()
        return self.ascent(call, history)

    def ascent(self, call: Call, history: Array) -> Ascent:
        scalars = call.fetch(self.scalars).view(CLIMB)[:, 0]
        n_iter, values = (scalars["n_passes"] - 1).clip(0), scalars["value"].copy()
        history = call.fetch(history)[:, : 1 + n_iter.max()]
        history[np.arange(len(history)), n_iter] = values
        return Ascent(call.fetch(self.reached), values, n_iter, scalars["stop"].copy(), history)


def _vectors_width(n_coordinates: int) -> int:
    return (5 + 2 * MEMORY) * n_coordinates + MEMORY + STRETCH


class _Runs:
    """Those that are still going. Every attribute is an array that starts with an axis of them."""

    def __init__(self, points: np.ndarray, owners: np.ndarray, found: Step) -> None:
        count, width = found.direction.shape
        self.numbers, self.points, self.owners = np.arange(count), points.copy(), owners
        self.value, self.direction, self.information, self.following = found[:4]
        self.anchor = self.points.copy() if found.anchor is None else found.anchor
        self.share = np.ones(count)  # of EM's step, which is cut after it has lost
        self.steps, self.changes = np.zeros((2, count, min(MEMORY, 2 * width), width))
        # Of each step with its own change, and the inverse of their products with those no older.
        self.curvatures = np.zeros(self.steps.shape[:2])
        self.inverse = np.zeros((*self.curvatures.shape, self.curvatures.shape[1]))
        self.ratio, self.length = np.ones(count), np.ones(count)
        self.gains = np.full((count, STRETCH), np.inf)
        self.calm = np.zeros(count, bool)  # whether the step before promised next to nothing

    def keep(self, chosen: np.ndarray) -> None:
        vars(self).update({name: array[chosen] for name, array in vars(self).items()})

    def aim(self, gradient: np.ndarray) -> np.ndarray:
        """The estimate of the inverse Hessian times the gradient.

        The two loops of L-BFGS are substitutions with one triangle, whose inverse is kept.
        """
        amounts = self.inverse @ (self.steps @ gradient[..., None])
        aim = self.ratio[:, None, None] * (gradient[..., None] - self.changes.mT @ amounts)
        amounts = self.inverse.mT @ (self.curvatures[..., None] * amounts - self.changes @ aim)
        return (aim + self.steps.mT @ amounts)[..., 0]

    def remember(self, step: np.ndarray, change: np.ndarray, n_done: int) -> np.ndarray:
        """Returns which of the steps met a downward curvature, and so are of use."""
        curvature, size = np.vecdot(step, change), np.vecdot(change, change)
        curved = curvature > 1e-8 * np.sqrt(size * np.vecdot(step, step))
        slot, reciprocal = n_done % self.steps.shape[1], np.where(curved, 1 / curvature, 0)
        self.steps[:, slot] = np.where(curved[:, None], step, 0)
        self.changes[:, slot] = change = np.where(curved[:, None], change, 0)
        self.curvatures[:, slot] = np.where(curved, curvature, 0)
        self.inverse[:, slot] = self.inverse[:, :, slot] = 0
        column = (self.inverse @ (self.steps @ change[..., None]))[..., 0]
        column[:, slot] = -1
        self.inverse[:, :, slot] = -reciprocal[:, None] * column
        self.ratio = np.where(curved, (curvature / size).clip(1, 1e3), self.ratio)
        return curved

    def have_converged(self, predicted: np.ndarray, goal: Goal) -> np.ndarray:
        was_calm, self.calm = self.calm, predicted < goal.step
        crawling = (self.gains.sum(axis=1) < goal.stretch) & (predicted < goal.promise / 50)
        return (was_calm & self.calm) | crawling

    def advance(
        self, surface: Slopes, gradient: np.ndarray, aim: np.ndarray, row: np.ndarray, n_done: int
    ) -> None:
        roots, weighty = np.sqrt(self.information), self.information > row[:, None]
        far = abs(self.direction).max(axis=1, where=weighty, initial=0) > 0.5
        plain = far | (self.length < SHORTEST) | (n_done == 0)
        # No coordinate moves by more than 1. Those that few rows inform do not hold the rest back.
        move = np.where(roots > 0, aim / roots, 0)
        longest = abs(move).max(axis=1, where=weighty, initial=1e-300)
        self.length = np.where(plain, 1, np.minimum(self.length, 1 / longest))
        own = self.share[:, None] * self.direction.clip(-1, 1)
        move = np.where(plain[:, None], own, self.length[:, None] * move).clip(-1, 1)
        is_whole = plain & (self.share == 1)
        trial = np.where(is_whole[:, None], self.following, surface.move(self.anchor, move))

        found = surface.step(trial, self.owners)
        step, slope = roots * move, np.sqrt(found.information) * found.direction
        gain, by_slopes = found.value - self.value, np.vecdot(step, gradient + slope) / 2
        gain = np.where(abs(gain) <= found.slack, by_slopes, gain)
        taken = plain | (gain > 0)
        if found.anchor is not None:
            taken &= found.value >= self.value - found.slack
            self.share = np.where(taken, 1, self.share / np.where(plain, 4, 1))
        self.inverse[plain], self.ratio[plain] = 0, 1
        curved = self.remember(step, gradient - slope, n_done)
        longer = np.where(curved, np.minimum(4 * self.length, 1), 4 * self.length)
        self.length = np.where(taken, longer, self.length / 4)
        self.gains[:, n_done % STRETCH] = np.where(taken, gain, 0)
        kept = (
            self.anchor,
            self.points,
            self.value,
            self.direction,
            self.information,
            self.following,
        )
        anchor = trial if found.anchor is None else found.anchor
        for array, new in zip(kept, (anchor, trial, *found[:4]), strict=False):
            array[taken] = new[taken]


def accelerate(
    surface: Slopes, points: np.ndarray, owners: np.ndarray, max_iter: int, bar: Progress
) -> Ascent:
    """Climbs from each point until it has converged. After Ctrl-C the runs stay where they are."""
    runs, count = _Runs(points, owners, surface.step(points, owners)), len(points)
    ends, n_iter, stop = points.copy(), np.zeros(count, np.int64), np.full(count, Stop.INTERRUPTED)
    history: list[np.ndarray] = []
    goal = surface.goal.at(owners)
    with bar.until_interrupted():
        for n_done in range(max_iter + 1):
            history.append(np.full(count, np.nan))
            history[-1][runs.numbers] = runs.value
            ends[runs.numbers], n_iter[runs.numbers] = runs.points, n_done
            gradient = np.sqrt(runs.information) * runs.direction
            aim = runs.aim(gradient)
            predicted = np.maximum(np.vecdot(gradient, aim), np.vecdot(gradient, gradient)) / 2
            reasons = np.full(len(aim), Stop.MAX_ITER if n_done == max_iter else Stop.INTERRUPTED)
            reasons[runs.have_converged(predicted, goal)] = Stop.CONVERGED
            reasons[np.isnan(runs.value)] = Stop.FAILED
            stop[runs.numbers], going = reasons, reasons == Stop.INTERRUPTED
            if not going.any():
                break
            if not going.all():
                runs.keep(going)
                goal, gradient, aim = goal.at(going), gradient[going], aim[going]
            runs.advance(surface, gradient, aim, goal.row, n_done)
            bar.advance()
    values = np.stack(history, axis=1)
    return Ascent(ends, values[np.arange(count), n_iter], n_iter, stop, values)
