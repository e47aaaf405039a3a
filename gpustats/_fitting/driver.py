"""A fit from its starts to its end: the pieces of a batch, the finalists, saddles and Ctrl-C."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import numpy as np

from gpustats._fitting import racing
from gpustats._fitting.racing import Field
from gpustats._fitting.stopping import Stop
from gpustats._fitting.surface import Ascent, Surface
from gpustats._runtime import ties
from gpustats._runtime.progress import Progress

_Outcome = TypeVar("_Outcome")

_MOST_ESCAPES = 16
_WORTH_A_MOVE = 1e-3  # nats


def in_pieces(
    spans: Iterable[slice], fit: Callable[[slice], _Outcome], bar: Progress
) -> list[_Outcome]:
    """The outcomes of the pieces up to any Ctrl-C, which is raised if there are none."""
    outcomes: list[_Outcome] = []
    with bar.until_interrupted():
        for span in spans:
            outcomes.append(fit(span))
            if bar.interrupted:
                break
    bar.require_a_result(outcomes)
    return outcomes


def leaders(surface: Surface, field: Field, owners: np.ndarray, bar: Progress) -> Field:
    """Of finalists from a sample, the two that are best after a few steps on all the data."""
    if field.scores.shape[1] > 1 and not bar.interrupted:
        with bar.until_interrupted():
            field = racing.lap(surface, field.points, owners, 2).best(2)
    return field


def finish(
    surface: Surface, field: Field, owners: np.ndarray, at_once: int, max_iter: int, bar: Progress
) -> Ascent:
    """Each member's best run to convergence.

    The first `at_once` finalists all climb. A later one does only if the best so far has fallen
    behind it, as when a component collapses.
    """
    first = field.points[:, :at_once]
    each = owners.repeat(first.shape[1])
    climb = partial(_ascend, surface, first.reshape(len(each), -1), each, max_iter, bar)
    # Before a first pass from the user's own start, there is no fit so far to hand back.
    found = bar.see_through(climb) if field.scores.any() else climb()
    scores = bar.see_through(partial(surface.scores, found.points, each, found.value))
    if first.shape[1] > 1:
        best = ties.first_best(scores.reshape(len(owners), -1))
        best += first.shape[1] * np.arange(len(owners))
        found, scores = found.at(best), scores[best]
    with bar.until_interrupted():
        for place in range(at_once, field.scores.shape[1]):
            own = np.flatnonzero(~(scores > field.scores[:, place] - 1))
            if len(own) and not bar.interrupted:
                rivals = _ascend(surface, field.points[own, place], owners[own], max_iter, bar)
                own, better = _gains(surface, rivals, owners, own, scores)
                found = found.replaced(own, better)
        # Next to a saddle the slope is too slight to say which way is best, so starts count too.
        for suspects in (field.points[:, 0], None):
            found = _escape(surface, found, suspects, owners, scores, max_iter, bar)
    if bar.interrupted:
        found.stop[found.stop != Stop.FAILED] = Stop.INTERRUPTED
    return found


def _ascend(
    surface: Surface, points: np.ndarray, owners: np.ndarray, max_iter: int, bar: Progress
) -> Ascent:
    """Plain steps, which are cheap, and then accelerated ones for the runs that are left."""
    found = surface.iterate(points, owners, 0 if bar.interrupted else max_iter)
    slow = (found.stop == Stop.MAX_ITER) & (found.n_iter < max_iter)
    return carried_on(found, slow, surface.accelerate, owners, max_iter, bar)


def carried_on(
    found: Ascent,
    marked: np.ndarray,
    climb: Callable[[Ascent, np.ndarray, int], Ascent],
    owners: np.ndarray,
    max_iter: int,
    bar: Progress,
) -> Ascent:
    """The marked runs `climb` on, for the iterations that they all have left or until Ctrl-C."""
    if len(runs := np.flatnonzero(marked)) and not bar.interrupted:
        with bar.until_interrupted():
            left = max_iter - int(found.n_iter[runs].max())
            return found.continued(runs, climb(found.at(runs), owners[runs], left))
    return found


def _gains(
    surface: Surface, rivals: Ascent, owners: np.ndarray, members: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, Ascent]:
    """The members whose rivals beat their `scores`, which are raised, and those rivals."""
    theirs = surface.scores(rivals.points, owners[members], rivals.value)
    wins = theirs > np.nan_to_num(scores[members], nan=-np.inf) + _WORTH_A_MOVE
    scores[members[wins]] = theirs[wins]
    return members[wins], rivals.at(wins)


def _escape(
    surface: Surface,
    found: Ascent,
    points: np.ndarray | None,
    owners: np.ndarray,
    scores: np.ndarray,
    max_iter: int,
    bar: Progress,
) -> Ascent:
    """Kicks the converged runs off any saddle among `points`, or else among their own ends.

    To reach a higher maximum that way counts as one more iteration.
    """
    own = np.arange(len(owners))
    for _ in range(_MOST_ESCAPES if points is None else 1):
        own = own[(found.stop[own] == Stop.CONVERGED) & (found.n_iter[own] < max_iter)]
        if bar.interrupted or not len(own):
            break
        suspects, kicks = surface.kicks(
            (found.points if points is None else points)[own], owners[own]
        )
        if not len(own := own[suspects]):
            break
        best = racing.lap(surface, kicks, owners[own], 20).best(1).points[:, 0]
        own, better = _gains(
            surface, _ascend(surface, best, owners[own], max_iter, bar), owners, own, scores
        )
        jump = np.stack([found.value[own], better.value], axis=1)
        found = found.continued(own, better._replace(n_iter=np.ones_like(own), history=jump))
    return found
