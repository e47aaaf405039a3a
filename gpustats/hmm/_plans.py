"""Ordering sequences, cutting the long ones into segments, and sharing them among pieces.

All segments go side by side, so cutting pays for the sequences that would otherwise be running when
the others have ended. Joining them costs up to S recursions by their transfer matrices. It costs
little if they overlap, but that is only tried, and may have to be tried again with longer overlaps.
"""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from gpustats._runtime import memory
from gpustats._runtime.arrays import Array, upload
from gpustats._runtime.tables import as_table, pick
from gpustats.hmm._data import Arrangement
from gpustats.hmm._records import MOST_STATES_CUT, Pace, PiecePlan, Seams, split_counts, tree_of

_SHORTEST_SEGMENT = 32
FIRST_OVERLAP, _LONGER = 128, 4  # steps, and how many times as many the next try has
_RISK = 2  # Overlaps are tried if they would cost so many times less than a sure way.
# Matrices that are multiplied one after another. Those of few states take less time than the host
# does over the launches of a level, if the tree must be descended too.
_FAN_IN, _WIDE_FAN_IN, _FEW_STATES = 8, 16, 8
_PLACES = "first_row", "table_row", "result_row", "step"  # the fields that move with a task's start


class Demands(NamedTuple):
    n_states: int
    pace: Pace
    n_passes: int  # over a segment, once its entry is known
    scratch_rows: int | None  # that a piece's table may have; None if the table is the result
    place: Hashable  # false on the CPU
    overlap: int = FIRST_OVERLAP  # the steps in which the chain may forget


class Cut(NamedTuple):
    longest_whole: int  # Longer sequences are cut
    segment: int  # into segments of at least this length,
    overlap: int = 0  # which overlap by so many steps, or else have transfer matrices.


@memory.kept_plans(8)
def plans_for(arrangement: Arrangement, demands: Demands) -> list[PiecePlan]:
    return make_plans(arrangement.tasks(), demands)


def make_plans(sequences: np.ndarray, demands: Demands, cut_all: bool = False) -> list[PiecePlan]:
    if not len(sequences):
        return []
    sequences = _longest_first(sequences)
    longest_whole, segment, overlap = (
        Cut(0, int(_segment_length(sequences["n_steps"].sum(), demands.pace)))
        if cut_all
        else cutting(sequences["n_steps"], demands)
    )
    is_long, plans = sequences["n_steps"] > longest_whole, []
    send = upload if demands.place else np.asarray
    fan_in = _WIDE_FAN_IN if demands.n_passes and demands.n_states <= _FEW_STATES else _FAN_IN
    for chosen, cut in ((np.flatnonzero(~is_long), False), (np.flatnonzero(is_long), True)):
        lengths = sequences["n_steps"][chosen]
        piece = (lengths.cumsum() - lengths) // (demands.scratch_rows or 2**62)
        for own in np.split(chosen, np.flatnonzero(np.diff(piece)) + 1) if len(chosen) else ():
            tasks = pick(sequences, own)
            ends = tasks["n_steps"].cumsum()
            if demands.scratch_rows is not None:
                tasks["table_row"] = ends - tasks["n_steps"]
            parts, counts = _segments(tasks, segment) if cut else (tasks, np.zeros(0))
            plan = PiecePlan(parts, send(as_table(parts)), int(ends[-1]), [], tasks)
            if cut and overlap:
                plan.seams = _seams(plan, counts, demands._replace(overlap=overlap), send)
            elif cut:
                levels = tree_of(counts, fan_in)
                levels[-1][:, 2], levels[-1][:, 3] = tasks["entry"], tasks["slot"]
                plan.levels = [send(runs) for runs in levels]
            plans.append(plan)
    return plans


def _longest_first(sequences: np.ndarray) -> np.ndarray:
    """Each model's sequences stay together. Neighbours of one length keep a warp busy."""
    lengths, models = sequences["n_steps"], sequences["model"]
    if (lengths == lengths[0]).all() and (np.diff(models) >= 0).all():
        return sequences
    longest = np.zeros(models.max() + 1, np.int64)
    np.maximum.at(longest, models, lengths)
    keys = (-lengths, models, -longest[models]) if len(longest) > 1 else (-lengths,)
    return pick(sequences, np.lexsort(keys))


def cutting(lengths: np.ndarray, demands: Demands) -> Cut:
    (width, transfer, overhead, most), longest = demands.pace, int(lengths.max())
    if longest <= overhead:
        return Cut(longest, 0)
    # Leave whole the sequences below each power of two in turn.
    whole_rows = np.bincount(np.frexp(lengths)[1], lengths).cumsum()
    limits = np.minimum(2 ** np.arange(len(whole_rows)) - 1, longest)
    cut_rows, n_passes, overlap = whole_rows[-1] - whole_rows, demands.n_passes, demands.overlap
    whole = max(n_passes, 1) * np.maximum(limits * (whole_rows > 0), whole_rows / width)
    whole[limits < _SHORTEST_SEGMENT] = np.inf

    segments = _segment_length(cut_rows, demands.pace)
    joined = overhead + np.maximum(segments, cut_rows * transfer / width)
    joined += n_passes * np.maximum(segments, cut_rows / width)
    joined = whole + np.where(
        cut_rows, joined if demands.n_states <= MOST_STATES_CUT else np.inf, 0
    )

    longer = (cut_rows // width).clip(overlap, max(most, 4 * overlap))
    tried = max(n_passes, 1) * np.maximum(longer, cut_rows / width) * (1 + overlap / longer)
    tried = whole + _RISK * tried + 2 * overhead
    tried[(cut_rows == 0) | (limits < 2 * longer - 1)] = np.inf  # Each has a seam.
    if tried.min() < joined.min():
        return Cut(int(limits[best := tried.argmin()]), int(longer[best]), overlap)
    return Cut(int(limits[best := joined.argmin()]), int(segments[best]))


def _segment_length(cut_rows: np.ndarray, pace: Pace) -> np.ndarray:
    return (cut_rows * pace.transfer / (2 * pace.width)).clip(
        _SHORTEST_SEGMENT, pace.longest_segment
    )


def _segments(sequences: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Their tasks, and how many each sequence has."""
    parts = np.maximum(sequences["n_steps"] // length, 1)
    tasks = pick(sequences, np.arange(len(parts)).repeat(parts))
    lengths = split_counts(sequences["n_steps"], parts)
    before = sequences["n_steps"].cumsum() - sequences["n_steps"]
    steps = lengths.cumsum() - lengths - before.repeat(parts)
    tasks["first"] &= steps == 0
    tasks["last"] &= steps + lengths == tasks["n_steps"]
    for name in _PLACES:
        tasks[name] += steps
    tasks["n_steps"] = lengths
    tasks["entry"] = tasks["slot"] = np.arange(len(tasks))
    return tasks, parts


def _seams(
    plan: PiecePlan, counts: np.ndarray, demands: Demands, send: Callable[[np.ndarray], Array]
) -> Seams:
    edges, overlap, sequences = np.r_[0, counts.cumsum()], demands.overlap, plan.sequences
    right = np.delete(np.arange(len(plan.tasks)), edges[:-1])
    before, after = pick(plan.tasks, right - 1), pick(plan.tasks, right)
    for name in _PLACES:
        before[name] += before["n_steps"] - overlap
    before["entry"], before["slot"], after["last"] = right % 2, right, 1
    before["n_steps"] = after["n_steps"] = overlap
    numbers = [right - 1, right, after["table_row"], after["result_row"], edges, edges[:-1]]
    numbers += edges[1:] - 1, sequences["entry"], sequences["slot"]
    longer = demands._replace(overlap=_LONGER * overlap)
    plans = (PiecePlan(own, send(as_table(own)), plan.n_rows, [], own) for own in (before, after))
    instead = functools.cache(lambda: make_plans(sequences, longer))
    return Seams._make([overlap, *plans, *(send(own.copy()) for own in numbers), instead])
