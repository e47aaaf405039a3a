"""Classes that are too rare for a race's sample to show, such as a regime of a few short bursts.

If the leader has a class that the sample can do without, that class becomes a *probe*: one that is
seldom entered, and is wider than the others or a little apart from them. EM on all the rows then
gives it whatever rows the others explain badly.
"""

import functools
from typing import Protocol

import numpy as np

from gpustats._fitting import driver, racing
from gpustats._fitting.racing import Field
from gpustats._fitting.surface import Course, Surface
from gpustats._runtime import pieces
from gpustats._runtime.progress import Progress

_ENTRIES = 4  # that a probe expects in all of a member's rows
_LEAVING = 0.1  # its chance at each step of a chain
_LEAST = 1e-12  # So a state that led only to an absent one still leads on.
_SPARE_LOSS = 20  # nats
_STEPS_ON_SAMPLE, _STEPS_WITHOUT, _STEPS_WITH = 3, 2, 8
_N_TURNS, _MOST_FAILURES, _MOST_CLASSES = 2, 4, 32


class Probes(Protocol):
    """How a family varies its points."""

    n_classes: int
    n_parameters: int  # of the whole model
    n_placed: int  # the last of the probes, which were fitted to some rows already

    def without(self, points: np.ndarray, absent: np.ndarray) -> np.ndarray:
        """The `absent` classes (points, n_classes) are never entered."""

    def probes(
        self, points: np.ndarray, owners: np.ndarray, spare: np.ndarray, turns: np.ndarray
    ) -> np.ndarray:
        """(points, probes, size), from points that are each `without` their `spare` class. They lie
        in other directions at the second of the `turns`, which count from zero."""


def leaders(
    field: Field,
    owners: np.ndarray,
    family: Probes,
    on_sample: Course,
    on_all: Surface,
    margin: float,
    bar: Progress,
) -> Field:
    """`driver.leaders`, or better ones. A probe fails unless it raises the lead by the `margin`."""
    field, n = driver.leaders(on_all, field, owners, bar), family.n_classes
    rare, (turns, failures) = np.zeros((len(owners), n), bool), np.zeros((2, len(owners)), int)
    own = np.flatnonzero(np.isfinite(field.scores[:, 0]) & (1 < n <= _MOST_CLASSES))
    with bar.until_interrupted():
        while len(own) and not bar.interrupted:
            spare = _spare(field.points[own, 0], owners[own], rare[own], family, on_sample)
            own, spare = own[spare >= 0], spare[spare >= 0]
            if not len(own) or bar.interrupted:
                break
            points = field.points[own, 0]
            # The other classes first take up the spare one's rows, or else the probe would.
            fewer = family.without(points, spare[:, None] == np.arange(n))
            fewer, bare = on_all.run(fewer, owners[own], _STEPS_WITHOUT)
            probes = family.probes(fewer, owners[own], spare, turns[own])
            ends, scores = _trial(points, probes, family.n_placed, owners[own], on_all)
            if not bar.interrupted:
                field.points[own, 0], field.scores[own, 0] = ends[:, 0], scores[:, 0]
                found = field.admit(own, Field(ends[:, 1:], scores[:, 1:])) > margin
                # What is spare in the sample, and not in all the rows, was a rare class already.
                rare[own, spare] = found | (bare < scores[:, 0] - _most_loss(family))
                turns[own] += ~rare[own, spare]
                failures[own] += ~found
                own = own[(turns[own] < _N_TURNS) & (failures[own] < _MOST_FAILURES)]
    return field


def closed(probabilities: np.ndarray, absent: np.ndarray) -> np.ndarray:
    """Rows of probabilities (points, ..., classes) that never lead to the `absent` classes."""
    absent = np.expand_dims(absent, tuple(range(1, probabilities.ndim - 1)))
    rows = np.where(absent, 0, np.maximum(probabilities, _LEAST))
    return rows / rows.sum(axis=-1, keepdims=True)


def opened(probabilities: np.ndarray, spare: np.ndarray, n_rows: np.ndarray) -> np.ndarray:
    """Such rows with a way into each point's `spare` class. Transitions also get a way out."""
    rows, each = probabilities.copy(), np.arange(len(spare))
    rows[each, ..., spare] = np.expand_dims(_ENTRIES / n_rows, tuple(range(1, rows.ndim - 1)))
    if rows.ndim == 3:
        rows[each, spare] = _LEAVING / (rows.shape[2] - 1)
        rows[each, spare, spare] = 1 - _LEAVING
    return rows / rows.sum(axis=-1, keepdims=True)


def _most_loss(family: Probes) -> float:
    """The nats that a likelihood can lose without a spare class."""
    return _SPARE_LOSS + 2 * family.n_parameters / family.n_classes


def _spare(
    leaders: np.ndarray, owners: np.ndarray, rare: np.ndarray, family: Probes, course: Course
) -> np.ndarray:
    """A class of each leader that the sample can do without and that is not `rare`, or else -1.

    Given some steps, a twin can stand in for any class. So of those that cost little in the end, it
    is the one that costs least at once.
    """
    n = family.n_classes
    absent = rare[:, None] | np.eye(n + 1, n, -1, dtype=bool)
    runners = family.without(leaders.repeat(n + 1, axis=0), absent.reshape(-1, n))
    runners = runners.reshape(len(owners), n + 1, -1)
    in_the_end = racing.lap(course, runners, owners, _STEPS_ON_SAMPLE).scores
    is_spare = ~rare & (in_the_end[:, 1:] > in_the_end[:, :1] - _most_loss(family))
    if not is_spare.any():
        return np.full(len(owners), -1)
    at_once = np.where(is_spare, racing.lap(course, runners[:, 1:], owners, 0).scores, -np.inf)
    return np.where(at_once.max(axis=1) > -np.inf, at_once.argmax(axis=1), -1)


def _trial(
    leaders: np.ndarray, probes: np.ndarray, n_placed: int, owners: np.ndarray, course: Course
) -> Field:
    """Each leader, its placed probes and the best of its others, after the same steps.

    A placed probe would win a first step even on a few outliers, so it does not compete in one.
    A pass has room for only a few runs.
    """
    probes, placed = np.split(probes, [probes.shape[1] - n_placed], axis=1)
    spans = pieces.spans(probes.shape[1], racing.N_FINALISTS)
    laps = (racing.lap(course, probes[:, span], owners, 1) for span in spans)
    best = functools.reduce(Field.beside, laps).best(1)
    finalists = np.hstack([leaders[:, None], best.points, placed])
    return racing.lap(course, finalists, owners, _STEPS_WITH)
